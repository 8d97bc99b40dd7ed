/* linrec bench: picks the cases, and prints a table or lines of JSON. */
#include "commands.h"
#include "measure.h"
#include "presets.h"
#include "shape.h"

#include <cjson/cJSON.h>
#include <getopt.h>
#include <math.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum { MAX_CASES = 256, WORDS_BYTES = 4096, MAX_THREADS = 4096 };

typedef struct {
    bench_case cases[MAX_CASES];
    int count;
    char words[WORDS_BYTES]; /* the user's, which follow each case's own */
    bool json;
    bool check;
    bool scaling;
    bool sweeping;
    int64_t threads;
    pass first_pass;
    pass last_pass;
    int rows; /* printed so far */
} request;

/* One line of the results. */
typedef struct {
    const char *name;
    pass which;
    const timing *timing;
    const verdict *verdict; /* or NULL */
    const char *change;     /* words that were added to the case, or NULL */
    const timing *base;     /* of the case without them */
} row;

static const char TENFOLD[] = "tenfold";
static const char *const pass_names[PASSES] = {"forward", "train"};

static bool choose_pass(request *r, const char *name) {
    for (pass which = FORWARD; which < PASSES; which++)
        if (is_word(name, pass_names[which])) {
            r->first_pass = r->last_pass = which;
            return true;
        }
    return COMPLAIN("--pass is \"%s\", but must be forward or train", name);
}

static bool add_case(request *r, const char *name) {
    char known[1024] = "";
    for (int list = 0; list < 2; list++)
        for (const bench_case *c = list ? scaling_cases : bench_cases; c->name; c++) {
            if (is_word(name, c->name) && r->count < MAX_CASES) {
                r->cases[r->count++] = *c;
                return true;
            }
            append(known, sizeof known, "%s%s", *known ? ", " : "", c->name);
        }
    return COMPLAIN("there is no case \"%s\"; the cases are: %s", name, known);
}

static void print_heading(const bench *b, bool check) {
    print_device(&b->info);
    printf("ceilings: %.0f GB/s, %.0f GFLOP/s in f32\n\n", b->ceilings.bytes_per_us / 1e3,
           b->ceilings.f32_operations_per_us / 1e3);
    printf("%-18s %-8s %11s %11s %8s %14s %10s%s\n", "case", "pass", "time (us)", "floor (us)",
           "/ floor", "workspace (MB)", "saved (MB)", check ? "  error against the reference" : "");
}

static double memory_ratio(const row *r) {
    const needs *own = &r->timing->memory;
    const needs *base = &r->base->memory;
    return fmax((double)(own->lesser_workspace_bytes + own->saved_bytes), 1) /
           fmax((double)(base->lesser_workspace_bytes + base->saved_bytes), 1);
}

/* How many times further from its floor the change puts the case. */
static double floor_ratio(const row *r) {
    return r->timing->us / r->timing->floor_us / (r->base->us / r->base->floor_us);
}

static void print_row(const row *r) {
    const timing *t = r->timing;
    const verdict *v = r->verdict;
    printf("%-18s %-8s %11.1f %11.1f %8.2f %14.1f %10.1f", r->change ? "" : r->name,
           pass_names[r->which], t->us, t->floor_us, t->us / t->floor_us,
           (double)t->memory.lesser_workspace_bytes / 1e6, (double)t->memory.saved_bytes / 1e6);
    if (v)
        printf("  %.1e, bound %.1e: %s", v->error, v->bound,
               v->error <= v->bound ? "ok" : "FAILED");
    if (r->change == TENFOLD)
        printf("  tenfold: time x%.1f, memory x%.1f", t->us / r->base->us, memory_ratio(r));
    else if (r->change)
        printf("  x%.2f  %s", floor_ratio(r), r->change);
    putchar('\n');
}

static void print_json(const bench *b, const row *r) {
    const timing *t = r->timing;
    cJSON *line = cJSON_CreateObject();
    cJSON_AddStringToObject(line, "case", r->name);
    cJSON_AddStringToObject(line, "pass", pass_names[r->which]);
    cJSON_AddStringToObject(line, "backend", b->info.backend);
    cJSON_AddNumberToObject(line, "us", round(t->us * 1e3) / 1e3);
    cJSON_AddNumberToObject(line, "floor_us", round(t->floor_us * 1e3) / 1e3);
    cJSON_AddNumberToObject(line, "workspace_bytes", (double)t->memory.lesser_workspace_bytes);
    cJSON_AddNumberToObject(line, "saved_bytes", (double)t->memory.saved_bytes);
    cJSON_AddStringToObject(line, "device", b->info.description);
    if (r->verdict) {
        cJSON_AddNumberToObject(line, "error", r->verdict->error);
        cJSON_AddNumberToObject(line, "bound", r->verdict->bound);
    }
    if (r->change) {
        cJSON_AddStringToObject(line, "change", r->change);
        cJSON_AddNumberToObject(line, "floor_ratio", floor_ratio(r));
        cJSON_AddNumberToObject(line, "time_ratio", t->us / r->base->us);
        cJSON_AddNumberToObject(line, "memory_ratio", memory_ratio(r));
    }
    char *text = cJSON_PrintUnformatted(line);
    puts(text);
    cJSON_free(text);
    cJSON_Delete(line);
}

/* NULL clears the line. */
static void show_progress(const request *r, int index, const char *name) {
    if (r->json || !isatty(STDERR_FILENO))
        return;
    fputs("\r\033[K", stderr);
    if (name)
        fprintf(stderr, "[%d/%d] %s ...", index + 1, r->count, name);
}

static bool report(const bench *b, request *r, row line, const problem *p, const results *got,
                   const results *want) {
    const problem judged = line.which == TRAIN ? *p : forward_part(p);
    const verdict v = r->check ? judge(&judged, got, want) : (verdict){0};
    line.verdict = r->check ? &v : NULL;
    if (!r->json && !r->rows)
        print_heading(b, r->check);
    if (!r->json)
        print_device(&b->info);
    r->rows++;

    if (r->json)
        print_json(b, &line);
    else
        print_row(&line);
    fflush(stdout);
    return v.error <= v.bound ||
           COMPLAIN("%s: the error is past its bound in %s", line.name, v.name);
}

/* With a `change`, `base` has the timings without it. */
static bool run_case(const bench *b, request *r, int index, const char *change, const timing *base,
                     timing t[PASSES]) {
    const bench_case *c = &r->cases[index];
    char words[2 * WORDS_BYTES] = "";
    append(words, sizeof words, "%s %s %s", c->words, r->words, change ? change : "");
    problem p;
    results got = {0};
    results want = {0};
    show_progress(r, index, c->name ? c->name : "timing");
    bool done = problem_from_words(&p, words, r->last_pass == TRAIN);
    const pass last = p.trains ? TRAIN : FORWARD;
    if (done && r->first_pass <= last)
        done = measure(b, &p, c->decoding, r->first_pass, t, r->check ? &got : NULL) &&
               (!r->check || solve_by_reference(&p, &want));
    show_progress(r, index, NULL);
    for (pass which = r->first_pass; done && which <= last; which++) {
        const row line = {c->name ? c->name : p.info.name, which, &t[which], NULL, change,
                          change ? &base[which] : NULL};
        done = report(b, r, line, &p, &got, &want);
    }
    results_free(&got);
    results_free(&want);
    problem_free(&p);
    return done;
}

/* NULL if the case has none. */
static const char *const *changes_to(const request *r, const char *name) {
    static const char *const scaled[] = {TENFOLD, NULL};
    for (const sweep *s = sweeps; r->sweeping && name && s->name; s++)
        if (!strcmp(s->name, name))
            return s->changes;
    return r->scaling ? scaled : NULL;
}

static bool check_sweeps(const request *r) {
    char known[1024] = "";
    for (const sweep *s = sweeps; s->name; s++)
        append(known, sizeof known, "%s%s", *known ? ", " : "", s->name);
    if (r->scaling)
        return COMPLAIN("--sweep and --scaling do not go together");
    for (int i = 0; i < r->count; i++)
        if (!changes_to(r, r->cases[i].name))
            return COMPLAIN("--sweep takes only these cases: %s", known);
    return true;
}

static bool run_cases(request *r) {
    bench b;
    bool done = bench_open((int)r->threads, &b);
    const bool standard = !r->count;
    for (const bench_case *c = r->scaling ? scaling_cases : bench_cases; standard && c->name; c++)
        if (c->for_cpu == (b.info.memory == LR_MEMORY_HOST) &&
            (!r->sweeping || changes_to(r, c->name)))
            r->cases[r->count++] = *c;
    for (int i = 0; done && i < r->count; i++) {
        timing t[2][PASSES] = {0};
        done = run_case(&b, r, i, NULL, NULL, t[0]);
        for (const char *const *change = changes_to(r, r->cases[i].name); done && change && *change;
             change++)
            done = run_case(&b, r, i, *change, t[0], t[1]);
    }
    bench_close(&b);
    return done && (r->rows || COMPLAIN("nothing to train: that takes an op with a backward pass, "
                                        "and no slots or in-place states"));
}

int command_bench(int argc, char **argv) {
    static const struct option flags[] = {{"case", required_argument, NULL, 'c'},
                                          {"threads", required_argument, NULL, 't'},
                                          {"json", no_argument, NULL, 'j'},
                                          {"check", no_argument, NULL, 'k'},
                                          {"scaling", no_argument, NULL, 's'},
                                          {"pass", required_argument, NULL, 'p'},
                                          {"sweep", no_argument, NULL, 'w'},
                                          {"help", no_argument, NULL, 'h'},
                                          {0}};
    static request r = {.last_pass = TRAIN};
    for (int flag; (flag = getopt_long(argc, argv, ":h", flags, NULL)) != -1;) {
        bool accepted = true;
        if (flag == 'c')
            accepted = add_case(&r, optarg);
        else if (flag == 't')
            accepted =
                (parse_integer(optarg, &r.threads) && r.threads > 0 && r.threads <= MAX_THREADS) ||
                COMPLAIN("--threads is \"%s\", but must be from 1 to %d", optarg, MAX_THREADS);
        else if (flag == 'p')
            accepted = choose_pass(&r, optarg);
        else if (flag == 'j')
            r.json = true;
        else if (flag == 's')
            r.scaling = true;
        else if (flag == 'w')
            r.sweeping = true;
        else if (flag == 'k')
            r.check = true;
        else
            return other_flag(flag, argv);
        if (!accepted)
            return give_up(EXIT_USAGE);
    }
    for (int i = optind; i < argc; i++)
        append(r.words, sizeof r.words, "%s ", argv[i]);
    if (r.words[WORDS_BYTES - 2]) {
        set_complaint("the words are longer than the limit of %d bytes", WORDS_BYTES - 2);
        return give_up(EXIT_USAGE);
    }
    if (!r.count && *r.words)
        r.cases[r.count++] = (bench_case){.words = ""};
    if (r.sweeping && !check_sweeps(&r))
        return give_up(EXIT_USAGE);
    return run_cases(&r) ? 0 : give_up(EXIT_FAILED);
}

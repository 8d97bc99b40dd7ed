#include "core/system.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#ifdef _WIN32
#include <errno.h>
#include <malloc.h>
#include <windows.h>

static const char SEPARATORS[] = "/\\";

void *allocate_aligned(size_t alignment, size_t bytes) {
    return _aligned_malloc(bytes, alignment);
}

void free_aligned(void *memory) {
    _aligned_free(memory);
}

/* The flag keeps the current folder and PATH out of the search. */
void *open_library(const char *name) {
    return name ? LoadLibraryExA(name, NULL, LOAD_LIBRARY_SEARCH_DEFAULT_DIRS)
                : GetModuleHandleA(NULL);
}

void *find_function(void *library, const char *name) {
    return library ? (void *)GetProcAddress(library, name) : NULL;
}

void after_fork(void (*in_child)(void)) {
    (void)in_child;
}

static void make_folder(const char *path) {
    CreateDirectoryA(path, NULL);
}

bool replace_file(const char *from, const char *to) {
    if (MoveFileExA(from, to, MOVEFILE_REPLACE_EXISTING))
        return true;
    errno = EACCES;
    return false;
}

/* Returns the file's kind, such as FILE_TYPE_DISK, or FILE_TYPE_UNKNOWN if there is none. */
static DWORD inspect(const char *path, DWORD flags, BY_HANDLE_FILE_INFORMATION *info) {
    HANDLE file = CreateFileA(path, 0, FILE_SHARE_READ | FILE_SHARE_WRITE | FILE_SHARE_DELETE, NULL,
                              OPEN_EXISTING, flags | FILE_FLAG_BACKUP_SEMANTICS, NULL);
    if (file == INVALID_HANDLE_VALUE)
        return FILE_TYPE_UNKNOWN;
    const DWORD kind = GetFileType(file);
    GetFileInformationByHandle(file, info);
    CloseHandle(file);
    return kind;
}

bool is_special_file(const char *path) {
    BY_HANDLE_FILE_INFORMATION info = {0};
    const DWORD kind = inspect(path, FILE_FLAG_OPEN_REPARSE_POINT, &info);
    return kind == FILE_TYPE_CHAR || kind == FILE_TYPE_PIPE ||
           info.dwFileAttributes & (FILE_ATTRIBUTE_DIRECTORY | FILE_ATTRIBUTE_REPARSE_POINT);
}

bool is_same_file(const char *a, const char *b) {
    BY_HANDLE_FILE_INFORMATION first = {0};
    BY_HANDLE_FILE_INFORMATION second = {0};
    return inspect(a, 0, &first) == FILE_TYPE_DISK && inspect(b, 0, &second) == FILE_TYPE_DISK &&
           first.dwVolumeSerialNumber == second.dwVolumeSerialNumber &&
           first.nFileIndexHigh == second.nFileIndexHigh &&
           first.nFileIndexLow == second.nFileIndexLow;
}

#else
#include <dlfcn.h>
#include <pthread.h>
#include <sys/stat.h>

static const char SEPARATORS[] = "/";

void *allocate_aligned(size_t alignment, size_t bytes) {
    void *memory;
    return posix_memalign(&memory, alignment, bytes) ? NULL : memory;
}

void free_aligned(void *memory) {
    free(memory);
}

void *open_library(const char *name) {
    return dlopen(name, RTLD_NOW | RTLD_LOCAL);
}

void *find_function(void *library, const char *name) {
    return library ? dlsym(library, name) : NULL;
}

void after_fork(void (*in_child)(void)) {
    pthread_atfork(NULL, NULL, in_child);
}

static void make_folder(const char *path) {
    mkdir(path, 0700);
}

bool replace_file(const char *from, const char *to) {
    return !rename(from, to);
}

bool is_special_file(const char *path) {
    struct stat status;
    return !lstat(path, &status) && !S_ISREG(status.st_mode);
}

bool is_same_file(const char *a, const char *b) {
    struct stat first;
    struct stat second;
    return !stat(a, &first) && !stat(b, &second) && first.st_dev == second.st_dev &&
           first.st_ino == second.st_ino;
}
#endif

void make_folders(char *path) {
    for (char *end = strpbrk(path + 1, SEPARATORS); end; end = strpbrk(end + 1, SEPARATORS)) {
        const char separator = *end;
        *end = 0;
        make_folder(path);
        *end = separator;
    }
}

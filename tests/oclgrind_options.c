/* Preloaded under Oclgrind. When LLVM inlines a function that returns a struct, it leaves a marker
 * that Oclgrind 21.10 takes for an undefined function. No build option can turn that off. */
void LLVMParseCommandLineOptions(int count, const char *const *words, const char *overview);

__attribute__((constructor)) static void set_options(void) {
    const char *const words[] = {"", "-enable-noalias-to-md-conversion=false"};
    LLVMParseCommandLineOptions(2, words, "");
}

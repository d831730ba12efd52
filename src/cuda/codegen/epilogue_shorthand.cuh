// Shorter ways to call a generated epilogue, for kernels that fetch less of it ahead.

DEVICE void epilogue_finish(const Arguments &args, int row, int column, const f32 *results,
                            const EpilogueLoaded &loaded) {
  EpilogueShared shared;
  epilogue_share(args, column, shared);
  epilogue_finish(args, row, column, results, loaded, shared);
}

DEVICE void epilogue_run(const Arguments &args, int row, int column, const f32 *results) {
  EpilogueLoaded loaded;
  epilogue_load(args, row, column, loaded);
  epilogue_finish(args, row, column, results, loaded);
}

#include "quant/quant.h"
void scheme_export(const Scheme *scheme, const OnnxModel *model, const Module *module, const char *path) {
  (void)scheme, (void)model, (void)module;
  fail(FERRULE_UNSUPPORTED, "cannot write %s", path);
}

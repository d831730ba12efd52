#include "cli/trtexec/pins.h"

#include "cli/terminal.h"
#include "cli/trtexec/formats.h"

// The widest float type in "TYPE+TYPE", or NULL.
static const char *precision_in(const Flag *flag, const char *types) {
  const char *precision = NULL;
  for (const char *at = types;; at++) {
    const size_t length = strcspn(at, "+");
    const ferrule_dtype type = trtexec_type_named(at, length);
    if (!type) refuse_usage("%s takes types such as fp32, fp16 or int8, not \"%s\"", flag->name, types);
    if (type == FERRULE_FLOAT32 || (!precision && (type == FERRULE_FLOAT16 || type == FERRULE_BFLOAT16)))
      precision = trtexec_type_name(type);
    if (!*(at += length)) return precision;
  }
}

// A later entry of one flag replaces an earlier one of that name.
void trtexec_pin_layers(Settings *settings, const Flag *flag, const char *value) {
  const Texts entries = split_list(settings->arena, value);
  vec_each (entry, &entries) {
    const char *colon = strrchr(*entry, ':');
    if (!colon) refuse_usage("%s takes NAME:TYPE, not \"%s\"", flag->name, *entry);
    const LibraryOption pin = {flag->name, unquoted(settings->arena, *entry, (size_t)(colon - *entry)),
                               precision_in(flag, colon + 1)};
    if (!pin.value) note("%s has no effect on %s: only fp32, fp16 and bf16 can be asked for", flag->name, *entry);
    vec_each (earlier, &settings->trtexec.pins) {
      if (earlier->flag == pin.flag && !strcmp(earlier->name, pin.name)) earlier->value = NULL;
    }
    vec_push(settings->arena, &settings->trtexec.pins, pin);
  }
}

// A node has one precision for its arithmetic and its outputs, so FP32 wins if either flag asks for it.
static const char *settled_precision(const Settings *settings, const LibraryOption *pin) {
  vec_each (other, &settings->trtexec.pins) {
    if (other->value && !strcmp(other->name, pin->name) && !strcmp(other->value, "fp32")) return "fp32";
  }
  return pin->value;
}

void trtexec_settle_pins(Settings *settings) {
  if (settings->trtexec.unconstrained && settings->trtexec.pins.count) {
    warn("%s has no effect under --precisionConstraints=none", settings->trtexec.pins.items[0].flag);
    settings->trtexec.pins.count = 0;
  }
  // A named layer outranks a wildcard wherever it stands, and the library lets the last match win.
  for (int named = 0; named < 2; named++)
    vec_each (pin, &settings->trtexec.pins) {
      if (!pin->value || named != !strchr(pin->name, '*')) continue;
      const char *setting = arena_printf(settings->arena, "%s=%s?", pin->name, settled_precision(settings, pin));
      vec_push(settings->arena, &settings->options, (LibraryOption){pin->flag, "pin", setting});
    }
}

static bool has_layer(const ferrule_network *network, const char *pattern) {
  for (int i = 0; i < ferrule_network_layer_count(network); i++) {
    ferrule_attribute name;
    check(ferrule_layer_get(ferrule_network_layer(network, i), "name", &name));
    if (wildcard_matches(pattern, name.values)) return true;
  }
  return false;
}

void trtexec_warn_of_idle_pins(const Subject *subject) {
  if (!subject->model || !subject->settings->trtexec.pins.count) return;
  Subject other = {.arena = arena_open(), .path = subject->path};
  vec_each (pin, &subject->settings->trtexec.pins) {
    const bool has_many_stars = strchr(pin->name, '*') != strrchr(pin->name, '*');
    if (!has_many_stars && !has_layer(trtexec_network(&other), pin->name))
      warn("%s: %s has no layer named '%s'", pin->flag, subject->path, pin->name);
  }
  arena_close(other.arena);
}

#include "cli/files/feed.h"

#include <string.h>

#include "cli/files/ledger.h"
#include "cli/files/npy.h"
#include "cli/files/sample_feed.h"
#include "cli/terminal.h"

static bool is_picture(const char *path) {
  static const char *const extensions[] = {".jpg", ".jpeg", ".jpe", ".jfif", ".png"};
  for (int i = 0; i < COUNT_OF(extensions); i++)
    if (path_has_extension(path, extensions[i])) return true;
  return false;
}

// The file of a data set's folder for that input, or NULL.
static const char *data_set_file(Arena *arena, const char *folder, int input) {
  const char *protobuf = arena_printf(arena, "%s/input_%d.pb", folder, input);
  const char *numpy = arena_printf(arena, "%s/input_%d.npy", folder, input);
  return file_exists(protobuf) ? protobuf : file_exists(numpy) ? numpy : NULL;
}

static bool is_data_set(Arena *arena, const char *path) { return is_folder(path) && data_set_file(arena, path, 0); }

static bool holds_inputs(Arena *arena, const char *path) {
  if (is_folder(path)) return is_data_set(arena, path);
  return is_picture(path) || path_has_extension(path, ".npy") || path_has_extension(path, ".npz") ||
         path_has_extension(path, ".pb");
}

static void warn_of_strays(Arena *arena, const char *folder, Texts strays) {
  enum { MOST_NAMED = 8 };
  const char *names = "";
  for (int i = 0; i < strays.count && i < MOST_NAMED; i++)
    names = arena_printf(arena, "%s%s%s%s", names, i ? ", " : "", path_name(arena, strays.items[i]),
                         is_folder(strays.items[i]) ? "/" : "");
  warn("skipped %d of the entries of %s, which are not JPEG, PNG, .npy, .npz or .pb files: %s%s", strays.count, folder,
       names, strays.count > MOST_NAMED ? ", ..." : "");
}

static void add_paths(Feed *feed, Texts *paths, const char *path) {
  Arena *arena = feed->subject->arena;
  const bool holds_items = is_folder(path) && !is_data_set(arena, path);
  Texts entries = holds_items ? folder_list(arena, path) : (Texts){.items = &path, .count = 1}, strays = {0};
  vec_each (entry, &entries) {
    if (holds_items && !holds_inputs(arena, *entry)) {
      vec_push(arena, &strays, *entry);
      vec_push(arena, &feed->skipped, *entry);
      continue;
    }
    ledger_read(feed->subject->settings, *entry);
    vec_push(arena, paths, *entry);
  }
  if (strays.count == entries.count) refuse("%s holds no .jpg, .png, .npy, .npz or .pb files", path);
  if (strays.count) warn_of_strays(arena, path, strays);
}

static Source *source_of(Feed *feed, int input) {
  for (int i = 0; i < feed->sources.count; i++)
    if (feed->sources.items[i].input == input) return &feed->sources.items[i];
  vec_push(feed->subject->arena, &feed->sources, (Source){.input = input});
  return &feed->sources.items[feed->sources.count - 1];
}

// Returns the path, and sets `*input` if the argument names one. Names and paths may both hold an equals sign.
static const char *split_argument(Subject *subject, const char *argument, int *input) {
  for (const char *equals = strchr(argument, '='); equals; equals = strchr(equals + 1, '=')) {
    int named = subject_find_input(subject, arena_printf(subject->arena, "%.*s", (int)(equals - argument), argument));
    if (named < 0) continue;
    *input = named;
    return equals + 1;
  }
  if (strchr(argument, '=') && !file_exists(argument))
    refuse("%s has no input '%.*s'; its inputs are %s", subject->path, (int)strcspn(argument, "="), argument,
           infos_names(subject->arena, subject->inputs));
  return argument;
}

static Feed *feed_create(Subject *subject) {
  Feed *feed = arena_new(subject->arena, Feed, 1);
  feed->subject = subject;
  const int most_inputs = subject->inputs.count + subject->defaulted.count;
  feed->pictures = arena_new(subject->arena, PictureInput *, most_inputs);
  feed->conversion_noted = arena_new(subject->arena, bool, most_inputs);
  return feed;
}

static void add_source(Feed *feed, int input, const char *path) {
  if (!feed->subject->inputs.count) refuse("%s has no inputs, so %s cannot be one", feed->subject->path, path);
  add_paths(feed, &source_of(feed, input)->paths, path);
}

static void choose_items(Feed *feed) {
  for (int i = 0; i < feed->sources.count; i++) {
    Texts paths = feed->sources.items[i].paths;
    if (paths.count > 1 && feed->items.count > 1 && paths.count != feed->items.count)
      refuse("one input has %d files (%s, ...) and another %d (%s, ...); give each the same number, or one",
             feed->items.count, feed->items.items[0], paths.count, paths.items[0]);
    if (paths.count > feed->items.count || (paths.count == feed->items.count && is_picture(paths.items[0])))
      feed->items = paths;
  }
}

Feed *feed_open(Subject *subject, Texts arguments) {
  Feed *feed = feed_create(subject);
  int input = 0;
  for (int i = 0; i < arguments.count; i++) {
    const char *path = split_argument(subject, arguments.items[i], &input);
    add_source(feed, input, path);
  }
  choose_items(feed);
  return feed;
}

static bool is_sequence(const ferrule_tensor_info *info) {
  return info->kind == FERRULE_SEQUENCE || info->kind == FERRULE_OPTIONAL_SEQUENCE;
}

// An absent optional still has to pass tensors for its content, which are ignored.
static void add_absent_content(Arena *arena, const ferrule_tensor_info *info, Tensors *tensors) {
  int rank = is_sequence(info) ? 1 : info->rank > 0 ? info->rank : 0;
  int64_t *dims = arena_new(arena, int64_t, rank + 2);
  for (int axis = 0; axis < rank && !is_sequence(info); axis++)
    dims[axis] = info->dims[axis] < 0 ? 1 : info->dims[axis];
  ferrule_tensor content = {info->name, info->dtype, rank, dims, NULL};
  content.data = arena_alloc(arena, tensor_bytes(&content), 1);
  vec_push(arena, tensors, content);
  if (is_sequence(info))
    vec_push(arena, tensors,
             (ferrule_tensor){arena_printf(arena, "%s.shapes", info->name), FERRULE_INT64, 2, dims, dims});
}

void read_onnx_value(Arena *arena, const char *path, const ferrule_tensor_info *info, Tensors *tensors) {
  Arena *scratch = arena_child(arena);
  Bytes bytes = file_read(scratch, path);
  if (is_failed_download(bytes)) refuse_contents(path, bytes, "an ONNX tensor");
  ferrule_tensor *parts;
  int32_t count;
  check_file(ferrule_decode_onnx_value(bytes.data, bytes.size, info->kind, info->name, &parts, &count), path);
  arena_defer(arena, ferrule_free, parts);
  arena_clear(scratch);
  Tensors value = {.items = parts, .count = count};
  if (info->kind >= FERRULE_OPTIONAL_TENSOR && !tensors_find(value, info->name))
    add_absent_content(arena, info, tensors);
  for (int i = 0; i < count; i++) {
    bool untyped = i == 0 && is_sequence(info) && !tensor_count(parts) && ferrule_dtype_name(info->dtype);
    if (untyped) parts[i].dtype = info->dtype; // a file cannot state an empty sequence's type
    vec_push(arena, tensors, parts[i]);
  }
}

// Floats become other floats and integers other integers; anything else is more likely the wrong file.
static bool converts(ferrule_dtype from, ferrule_dtype to) {
  if (dtype_is_float(to)) return dtype_is_float(from) && ferrule_dtype_size(to) > 1;
  return ferrule_dtype_name(to) && !dtype_is_float(from);
}

static ferrule_tensor as_one_row(Arena *arena, ferrule_tensor array) {
  int64_t *dims = arena_new(arena, int64_t, array.rank + 1);
  dims[0] = 1;
  memcpy(dims + 1, array.dims, (size_t)array.rank++ * sizeof *dims);
  array.dims = dims;
  return array;
}

static void add_array(Feed *feed, Arena *arena, int input, ferrule_tensor array, const char *path, Tensors *tensors) {
  const ferrule_tensor_info *info = &feed->subject->inputs.items[input];
  array.name = info->name;
  if (tensors_find(*tensors, info->name)) refuse("%s: input '%s' is given twice", path, info->name);
  if (feed->any_batch && array.rank && array.rank == info->rank - 1) array = as_one_row(arena, array);
  bool fits = info->rank < 0 || info->rank == array.rank;
  for (int axis = feed->any_batch && array.rank > 1; fits && axis < info->rank; axis++)
    fits = info->dims[axis] < 0 || info->dims[axis] == array.dims[axis];
  if (!fits && info->kind == FERRULE_TENSOR)
    refuse("%s has the shape %s, but input '%s' takes %s", path, shape_text(arena, array.rank, array.dims), info->name,
           shape_text(arena, info->rank, info->dims));
  const ShapeFlag *flag = shapes_find(feed->subject->settings, feed->subject->inputs, input, shape_in_use, 0);
  if (flag && !feed->are_samples && !shape_equals(flag, array.rank, array.dims))
    refuse("%s has the shape %s, but %s gives input '%s' the shape %s", path, shape_text(arena, array.rank, array.dims),
           flag->flag, info->name, shape_text(arena, flag->rank, flag->dims));
  if (array.dtype != info->dtype && ferrule_dtype_name(info->dtype)) {
    const char *held = ferrule_dtype_name(array.dtype), *taken = ferrule_dtype_name(info->dtype);
    if (!converts(array.dtype, info->dtype))
      refuse("%s holds %s, but input '%s' takes %s", path, held, info->name, taken);
    if (!feed->conversion_noted[input])
      note("converting %s from %s to %s for input '%s'", path, held, taken, info->name);
    feed->conversion_noted[input] = true;
    array = tensor_convert(arena, &array, info->dtype, path);
  }
  vec_push(arena, tensors, array);
}

static void read_archive(Feed *feed, Arena *arena, int input, const char *path, Tensors *tensors) {
  Subject *subject = feed->subject;
  NpzMembers members = npz_unpack(arena, file_read(arena, path), path);
  const char *unused = NULL;
  int found = 0;
  for (int i = 0; i < members.count; i++) {
    const NpzMember *member = &members.items[i];
    int named = subject_find_input(subject, member->name);
    if (named < 0 && members.count == 1) named = input;
    if (named < 0 && i < subject->inputs.count && !strcmp(member->name, arena_printf(arena, "arr_%d", i))) named = i;
    if (named < 0) {
      unused = member->name;
      continue;
    }
    const char *source = arena_printf(arena, "%s (%s)", path, member->name);
    const ferrule_tensor array = npy_decode(arena, member->bytes, source, subject->inputs.items[named].dtype);
    add_array(feed, arena, named, array, source, tensors);
    found++;
  }
  if (!found)
    refuse("%s holds arrays such as '%s', but the inputs are %s", path, members.items[0].name,
           infos_names(arena, subject->inputs));
  if (unused && !feed->unused_array_noted)
    warn("%s: the array '%s' is not used, since the inputs are %s", path, unused, infos_names(arena, subject->inputs));
  feed->unused_array_noted |= unused != NULL;
}

void refuse_surplus_file(Arena *arena, const Subject *subject, const char *folder) {
  const char *file = data_set_file(arena, folder, subject->inputs.count);
  if (file)
    refuse("%s has no input to go to: the inputs are %s. One that has a default value must be named, as in --shape "
           "NAME=DIMS, and then comes last",
           file, infos_names(arena, subject->inputs));
}

static void read_path(Feed *feed, Arena *arena, int input, const char *path, Tensors *tensors) {
  const ferrule_tensor_info *info = &feed->subject->inputs.items[input];
  if (is_folder(path)) {
    for (int i = 0; i < feed->subject->inputs.count; i++) {
      const char *file = data_set_file(arena, path, i);
      if (file && !is_folder(file)) read_path(feed, arena, i, file, tensors);
    }
    refuse_surplus_file(arena, feed->subject, path);
  } else if (path_has_extension(path, ".npz")) {
    read_archive(feed, arena, input, path, tensors);
  } else if (path_has_extension(path, ".pb")) {
    Tensors parts = {0};
    read_onnx_value(arena, path, info, info->kind == FERRULE_TENSOR ? &parts : tensors);
    if (parts.count) add_array(feed, arena, input, parts.items[0], path, tensors);
  } else {
    Bytes bytes = file_read(arena, path);
    if (!path_has_extension(path, ".npy") && !bytes_start_with(bytes, "\x93NUMPY"))
      refuse_contents(path, bytes, "named as a .npy, .npz, .pb, .jpg or .png file");
    add_array(feed, arena, input, npy_decode(arena, bytes, path, info->dtype), path, tensors);
  }
}

static PictureInput *picture_plan(Feed *feed, int input, const char *path) {
  if (!feed->pictures[input]) feed->pictures[input] = picture_input_plan(feed->subject, input, path);
  return feed->pictures[input];
}

// How many items, from `item` on, this source can put in one batch.
static int batch_room(Feed *feed, const Source *source, int item) {
  const char *const *paths = source->paths.items + item;
  if (!is_picture(paths[0]) || feed->any_batch) return 1;
  int room = 1, batch = picture_plan(feed, source->input, paths[0])->batch;
  while (room < batch && item + room < source->paths.count && is_picture(paths[room])) room++;
  return room;
}

Batch feed_read(Feed *feed, Arena *arena, int item) {
  Batch batch = {.item_count = feed->items.count ? feed->items.count - item : 1};
  for (int i = 0; i < feed->sources.count; i++) {
    const Source *source = &feed->sources.items[i];
    int room = source->paths.count > 1 ? batch_room(feed, source, item) : batch.item_count;
    if (room < batch.item_count) batch.item_count = room;
  }
  for (int i = 0; i < feed->sources.count; i++) {
    const Source *source = &feed->sources.items[i];
    bool shared = source->paths.count == 1;
    const char *const *paths = source->paths.items + (shared ? 0 : item);
    if (!is_picture(paths[0])) {
      read_path(feed, arena, source->input, paths[0], &batch.inputs);
      continue;
    }
    PictureInput *plan = picture_plan(feed, source->input, paths[0]);
    int count = shared ? 1 : batch.item_count;
    vec_push(arena, &batch.inputs, picture_input_read(arena, plan, paths, count, feed->any_batch ? 1 : plan->batch));
    if (source->paths.items == feed->items.items && plan->info->rank == 4) batch.picture_rows = plan->batch;
  }
  return batch;
}

static bool shapes_may_vary(const Feed *feed) {
  for (int i = 0; i < feed->sources.count; i++) {
    Texts paths = feed->sources.items[i].paths;
    for (int j = 0; paths.count > 1 && j < paths.count; j++)
      if (!is_picture(paths.items[j])) return true;
  }
  return feed->subject->settings->resize == resize_none;
}

// The samples stand for the first input. Those of the other inputs that have one file keep it.
static Feed *open_samples(const Feed *inputs) {
  Feed *samples = feed_create(inputs->subject);
  samples->are_samples = true;
  samples->pictures = inputs->pictures;
  samples->conversion_noted = inputs->conversion_noted;
  add_source(samples, 0, inputs->subject->settings->samples);
  const char *first = samples->sources.items[0].paths.items[0];
  bool complete = is_folder(first) || path_has_extension(first, ".npz");
  for (int i = 0; !complete && i < inputs->sources.count; i++) {
    const Source *source = &inputs->sources.items[i];
    if (source->input > 0) add_source(samples, source->input, source->paths.items[0]);
  }
  choose_items(samples);
  return samples;
}

// Makes samples of the first `sample_count` items.
static void take_in(Feed *feed, int sample_count, bool cover) {
  Arena *scratch = arena_child(feed->subject->arena);
  int end = cover && shapes_may_vary(feed) ? feed->items.count : sample_count ? sample_count : 1;
  for (int item = 0; item < end && item < feed->items.count;) {
    Batch batch = feed_read(feed, scratch, item);
    if (cover) subject_cover(feed->subject, batch.inputs);
    if (item < sample_count) subject_add_sample(feed->subject, batch.inputs);
    item += batch.item_count;
    arena_clear(scratch);
  }
}

void feed_prepare(Feed *inputs, bool cover) {
  const Subject *subject = inputs->subject;
  const bool verifying = subject->settings->command == for_verify, has_samples = subject->settings->samples;
  if (!subject->model && !verifying && subject->settings->command != for_refit) return;
  if (cover || !has_samples) take_in(inputs, has_samples ? 0 : verifying ? inputs->items.count : 1, cover);
  if (!has_samples) return;
  Feed *samples = open_samples(inputs);
  if (cover && inputs->items.count) take_in(samples, 0, true);
  sample_feed_attach(samples);
}

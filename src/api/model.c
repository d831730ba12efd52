// Models, and ONNX's own tensor files.
#include "api/api.h"

Model api_model(const ferrule_model *model) {
  const Digest identity = digest_of(model->bytes.data, model->bytes.size);
  file_release_pages(model->bytes);
  return (Model){model->onnx, model->name, identity};
}

typedef struct Opening {
  const char *path, *folder;
  Bytes bytes;
  ferrule_model **model;
} Opening;

static void create_model(Arena *arena, Bytes bytes, const char *path, const char *folder, ferrule_model **result) {
  ferrule_model *model = arena_new(arena, ferrule_model, 1);
  *model = (ferrule_model){.arena = arena, .bytes = bytes, .name = path ? arena_string(arena, path) : "the model"};
  model->path = path ? path_resolve(arena, model->name) : NULL;
  model->onnx = onnx_parse(arena, bytes, model->name, folder ? arena_string(arena, folder) : NULL);
  arena_keep(arena);
  *result = model;
}

static void open_model(void *argument) {
  const Opening *call = argument;
  api_require(call->path, "path");
  api_require(call->model, "model");
  Arena *arena = arena_open();
  const char *slash = strrchr(call->path, '/');
  const char *folder = slash ? arena_printf(arena, "%.*s", (int)max_i64(slash - call->path, 1), call->path) : ".";
  create_model(arena, file_map(arena, call->path), call->path, folder, call->model);
}

ferrule_status ferrule_model_open(const char *path, ferrule_model **model) {
  return api_call(open_model, &(Opening){.path = path, .model = model});
}

static void parse_model(void *argument) {
  const Opening *call = argument;
  if (call->bytes.size) api_require(call->bytes.data, "bytes");
  api_require(call->model, "model");
  Arena *arena = arena_open();
  const Bytes copy = {arena_copy(arena, call->bytes.data, call->bytes.size), call->bytes.size};
  create_model(arena, copy, NULL, call->folder, call->model);
}

ferrule_status ferrule_model_parse(const void *bytes, size_t size, const char *folder, ferrule_model **model) {
  return api_call(parse_model, &(Opening){.folder = folder, .bytes = {bytes, size}, .model = model});
}

void ferrule_model_destroy(ferrule_model *model) {
  if (model) arena_free(model->arena);
}

const char *ferrule_model_file(const ferrule_model *model, int32_t index) {
  if (!model || index < 0) return NULL;
  return model->path && !index ? model->path : onnx_external_path(model->onnx, index - (model->path != NULL));
}

int32_t ferrule_model_tensor_count(const ferrule_model *model, ferrule_side side) {
  return model && (unsigned)side <= FERRULE_DEFAULTED_INPUT ? onnx_value_count(model->onnx, side) : 0;
}

typedef struct Query {
  const ferrule_model *model;
  ferrule_side side;
  int32_t index;
  ferrule_tensor_info *info;
} Query;

static void query(void *argument) {
  const Query *call = argument;
  api_require(call->model, "model");
  api_require_index(call->index, ferrule_model_tensor_count(call->model, call->side),
                    call->side == FERRULE_OUTPUT ? "output" : "input");
  api_write_info(call->info, onnx_value_info(call->model->onnx, call->side, call->index));
}

ferrule_status ferrule_model_tensor_info(const ferrule_model *model, ferrule_side side, int32_t index,
                                         ferrule_tensor_info *info) {
  return api_call(query, &(Query){model, side, index, info});
}

typedef struct Question {
  const char *domain, *op_type;
  int opset;
  bool supported;
} Question;

static void look_up_operator(void *argument) {
  Question *question = argument;
  api_require(question->domain, "domain");
  api_require(question->op_type, "op_type");
  question->supported = onnx_has_operator(question->domain, question->op_type, question->opset);
}

int ferrule_supports_operator(const char *domain, const char *op_type, int32_t opset) {
  Question question = {domain, op_type, opset, false};
  return api_call(look_up_operator, &question) == FERRULE_OK && question.supported;
}

typedef struct Decoding {
  Bytes bytes;
  ferrule_value_kind kind;
  const char *name;
  ferrule_tensor **tensors;
  int32_t *count;
} Decoding;

// Lays pieces out one after another. While `base` is NULL it only measures.
typedef struct Packer {
  char *base;
  size_t size;
} Packer;

static void *pack(Packer *packer, const void *bytes, size_t size) {
  char *place = packer->base ? packer->base + packer->size : NULL;
  if (place && bytes && size) memcpy(place, bytes, size);
  packer->size += (size + 15) & ~(size_t)15;
  return place;
}

static ferrule_tensor *pack_tensors(Packer *packer, TensorSet set) {
  ferrule_tensor *tensors = pack(packer, NULL, (size_t)set.count * sizeof *tensors);
  for (int i = 0; i < set.count; ++i) {
    const HostTensor *from = &set.items[i].tensor;
    ferrule_tensor tensor = tensor_to_public(pack(packer, set.items[i].name, strlen(set.items[i].name) + 1), from);
    tensor.dims = pack(packer, from->dims, (size_t)from->rank * sizeof from->dims[0]);
    tensor.data = pack(packer, from->data, host_tensor_bytes(from));
    if (tensors) tensors[i] = tensor;
  }
  return tensors;
}

static void decode(void *argument) {
  const Decoding *call = argument;
  if (call->bytes.size) api_require(call->bytes.data, "bytes");
  api_require(call->name, "name");
  api_require(call->tensors, "tensors");
  api_require(call->count, "count");
  api_require_index((int32_t)call->kind, FERRULE_OPTIONAL_SEQUENCE + 1, "value kind");
  Arena *scratch = arena_open();
  const TensorSet set = onnx_decode_value(scratch, call->bytes, call->kind, call->name);
  Packer measure = {0};
  pack_tensors(&measure, set);
  *call->tensors = pack_tensors(&(Packer){.base = heap_alloc(measure.size)}, set);
  *call->count = set.count;
  arena_close(scratch);
}

ferrule_status ferrule_decode_onnx_value(const void *bytes, size_t size, ferrule_value_kind kind, const char *name,
                                         ferrule_tensor **tensors, int32_t *count) {
  return api_call(decode, &(Decoding){{bytes, size}, kind, name, tensors, count});
}

#include "selftest/families.h"

// A model's layers are compiled together, so a few models of many layers take the least time. Odd extents leave tiles
// partly full. A new tactic needs a layer here: a unit test fails until it has one.

#define RESIDUAL_BLOCK                                                                                                 \
  "picture = input 3x3x61x61\n"                                                                                        \
  "stem = Conv picture ~64x3x7x7 ~64 pads=3,3,3,3 strides=2,2\n"                                                       \
  "stem_relu = Relu stem\n"                                                                                            \
  "pooled = MaxPool stem_relu kernel_shape=3,3 strides=2,2 pads=1,1,1,1\n"                                             \
  "spatial = Conv pooled ~64x64x3x3 ~64 pads=1,1,1,1\n"                                                                \
  "spatial_relu = Relu spatial\n"                                                                                      \
  "widened = Conv spatial_relu ~256x64x1x1 ~256\n"                                                                     \
  "shortcut = Conv pooled ~256x64x1x1\n"                                                                               \
  "joined = Add widened shortcut\n"                                                                                    \
  "joined_relu = Relu joined\n"                                                                                        \
  "narrowed = Conv joined_relu ~64x256x1x1 ~64\n"                                                                      \
  "narrowed_relu = Relu narrowed\n"                                                                                    \
  "strided = Conv narrowed_relu ~96x64x3x3 pads=1,1,1,1 strides=2,2\n"

#define OTHER_CONVOLUTIONS                                                                                             \
  "image = input 2x64x13x13\n"                                                                                         \
  "grouped = Conv image ~64x16x3x3 group=4 pads=1,1,1,1\n"                                                             \
  "depthwise = Conv grouped ~64x1x5x5 ~64 group=64 pads=2,2,2,2\n"                                                     \
  "transposed = ConvTranspose depthwise ~64x32x4x4 strides=2,2 pads=1,1,1,1\n"                                         \
  "volume = input 1x32x5x9x9\n"                                                                                        \
  "cubic = Conv volume ~32x32x3x3x3 pads=1,1,1,1,1,1\n"

#define POOLED_CONVOLUTION                                                                                             \
  "plane = input 2x32x16x16\n"                                                                                         \
  "inner = Conv plane ~64x32x3x3 pads=1,1,1,1\n"                                                                       \
  "unpooled = Conv inner ~64x64x3x3 pads=1,1,1,1\n"                                                                    \
  "halved = MaxPool unpooled kernel_shape=2,2 strides=2,2\n"                                                           \
  "last = Conv halved ~32x64x3x3\n"

#define MOBILE_BLOCKS                                                                                                  \
  "features = input 4x32x28x28\n"                                                                                      \
  "entry = Conv features ~32x32x3x3 pads=1,1,1,1\n"                                                                    \
  "expanded = Conv entry ~192x32x1x1 ~192\n"                                                                           \
  "expanded_clip = Clip expanded 0 6\n"                                                                                \
  "filtered = Conv expanded_clip ~192x1x3x3 ~192 group=192 pads=1,1,1,1\n"                                             \
  "filtered_clip = Clip filtered 0 6\n"                                                                                \
  "projected = Conv filtered_clip ~64x192x1x1 ~64\n"                                                                   \
  "excited = Conv projected ~64x1x3x3 ~64 group=64 pads=1,1,1,1\n"                                                     \
  "excited_relu = Relu excited\n"                                                                                      \
  "means = GlobalAveragePool excited_relu\n"                                                                           \
  "squeezed = Conv means ~16x64x1x1 ~16\n"                                                                             \
  "squeezed_relu = Relu squeezed\n"                                                                                    \
  "unsqueezed = Conv squeezed_relu ~64x16x1x1 ~64\n"                                                                   \
  "gate = Sigmoid unsqueezed\n"                                                                                        \
  "gated = Mul excited_relu gate\n"                                                                                    \
  "mixed = Conv gated ~128x64x1x1 ~128\n"                                                                              \
  "before_norm = Conv mixed ~128x128x3x3 ~128 pads=1,1,1,1\n"                                                          \
  "group_norm = GroupNormalization before_norm ~128 ~128 num_groups=32\n"                                              \
  "group_relu = Relu group_norm\n"                                                                                     \
  "after_norm = Conv group_relu ~32x128x3x3 pads=1,1,1,1\n"

#define QUANTISED_BLOCK                                                                                                \
  "narrow = input 3x24x13x19\n"                                                                                        \
  "narrow_codes = QuantizeLinear narrow 0.03125 output_dtype=3\n"                                                      \
  "narrow_values = DequantizeLinear narrow_codes 0.03125\n"                                                            \
  "widening = DequantizeLinear %72x24x1x1 0.001953125\n"                                                               \
  "wide = Conv narrow_values widening\n"                                                                               \
  "wide_codes = QuantizeLinear wide 0.03125 output_dtype=3\n"                                                          \
  "wide_values = DequantizeLinear wide_codes 0.03125\n"                                                                \
  "filters = DequantizeLinear %72x1x5x5 0.001953125\n"                                                                 \
  "filtered = Conv wide_values filters group=72 pads=2,2,2,2\n"                                                        \
  "filtered_codes = QuantizeLinear filtered 0.03125 output_dtype=3\n"                                                  \
  "filtered_values = DequantizeLinear filtered_codes 0.03125\n"                                                        \
  "means = GlobalAveragePool filtered_values\n"                                                                        \
  "squeezed = Conv means ~8x72x1x1 ~8\n"                                                                               \
  "squeezed_relu = Relu squeezed\n"                                                                                    \
  "unsqueezed = Conv squeezed_relu ~72x8x1x1 ~72\n"                                                                    \
  "gate = Sigmoid unsqueezed\n"                                                                                        \
  "gated = Mul filtered_values gate\n"                                                                                 \
  "projected = Conv gated ~40x72x1x1 ~40\n"

// Large enough to give every multiprocessor a few tiles.
#define NARROW_CONVOLUTIONS                                                                                            \
  "canvas = input 3x24x91x91\n"                                                                                        \
  "spread = Conv canvas ~48x24x3x3 ~48 pads=1,1,1,1\n"                                                                 \
  "spread_relu = Relu spread\n"                                                                                        \
  "gathered = Conv spread_relu ~16x48x1x1 ~16\n"

#define ATTENTION                                                                                                      \
  "queries = input 2x4x150x64\n"                                                                                       \
  "keys = input 2x2x333x64\n"                                                                                          \
  "values = input 2x2x333x64\n"                                                                                        \
  "attended = Attention queries keys values\n"

#define LINEAR                                                                                                         \
  "rows = input 333x320\n"                                                                                             \
  "linear = MatMul rows ~320x200\n"

#define DOUBLE_MATMUL                                                                                                  \
  "square = input 70x70\n"                                                                                             \
  "doubles = Cast square to=11\n"                                                                                      \
  "squared = MatMul doubles doubles\n"

#define TRANSFORMER_LAYER                                                                                              \
  "tokens = input 2x200x256\n"                                                                                         \
  "normal = RMSNormalization tokens ~256\n"                                                                            \
  "q = MatMul normal ~256x256\n"                                                                                       \
  "k = MatMul normal ~256x256\n"                                                                                       \
  "v = MatMul normal ~256x256\n"                                                                                       \
  "cosines = input 2x200x64\n"                                                                                         \
  "sines = input 2x200x64\n"                                                                                           \
  "q_turned = RotaryEmbedding q cosines sines num_heads=2\n"                                                           \
  "k_turned = RotaryEmbedding k cosines sines num_heads=2\n"                                                           \
  "causal = Attention q_turned k_turned v q_num_heads=2 kv_num_heads=2 is_causal=1\n"                                  \
  "merged = MatMul causal ~256x256\n"                                                                                  \
  "stream = Add merged tokens\n"                                                                                       \
  "layer_norm = LayerNormalization stream ~256 ~256\n"                                                                 \
  "opening = MatMul layer_norm ~256x512\n"                                                                             \
  "up = MatMul layer_norm ~256x512\n"                                                                                  \
  "opening_sigmoid = Sigmoid opening\n"                                                                                \
  "opening_silu = Mul opening opening_sigmoid\n"                                                                       \
  "hidden = Mul opening_silu up\n"                                                                                     \
  "down = MatMul hidden ~512x256\n"                                                                                    \
  "left = input 3x130x96\n"                                                                                            \
  "right = input 3x96x72\n"                                                                                            \
  "batched = MatMul left right\n"                                                                                      \
  "others = input 3x72x96\n"                                                                                           \
  "flipped = Transpose others perm=0,2,1\n"                                                                            \
  "likeness = MatMul left flipped\n"

#define SHORT_SEQUENCES                                                                                                \
  "sentences = input 33x70x16\n"                                                                                       \
  "asked = MatMul sentences ~16x128\n"                                                                                 \
  "offered = MatMul sentences ~16x128\n"                                                                               \
  "carried = MatMul sentences ~16x128\n"                                                                               \
  "self_attended = Attention asked offered carried q_num_heads=2 kv_num_heads=2\n"

#define FOLDED_NORM                                                                                                    \
  "words = input 200x32\n"                                                                                             \
  "embedded = MatMul words ~32x352\n"                                                                                  \
  "settled = RMSNormalization embedded ~352\n"                                                                         \
  "answer = MatMul settled ~352x400\n"

#define DECODER_STEP                                                                                                   \
  "token = input 2x1x512\n"                                                                                            \
  "past_keys = input 2x2x100x64 half\n"                                                                                \
  "past_values = input 2x2x100x64 half\n"                                                                              \
  "normal = RMSNormalization token ~512\n"                                                                             \
  "q = MatMul normal ~512x512\n"                                                                                       \
  "heads = Reshape q #2,8,1,64\n"                                                                                      \
  "half_heads = Cast heads to=10\n"                                                                                    \
  "row = input 2x2x1x64 half\n"                                                                                        \
  "keys = TensorScatter past_keys row #70,99\n"                                                                        \
  "values = TensorScatter past_values row #70,99\n"                                                                    \
  "attended = Attention half_heads keys values\n"                                                                      \
  "log = input 2x2x100x64 half\n"                                                                                      \
  "logged = TensorScatter log row #3,50\n"                                                                             \
  "weights = DequantizeLinear %512x256 ~4x256 axis=0 block_size=128\n"                                                 \
  "few = MatMul normal weights\n"                                                                                      \
  "prompt = input 150x512\n"                                                                                           \
  "more_weights = DequantizeLinear %512x256 ~4x256 axis=0 block_size=128\n"                                            \
  "many = MatMul prompt more_weights\n"

#define RECURRENT_LAYER                                                                                                \
  "steps = input 12x5x64\n"                                                                                            \
  "remembered = LSTM steps ~1x512x64 ~1x512x128 hidden_size=128\n"                                                     \
  "gated = GRU steps ~1x192x64 ~1x192x64 hidden_size=64 linear_before_reset=1\n"

const Family checked_families[] = {
    {"convolutions", "fp16",
     .model = RESIDUAL_BLOCK OTHER_CONVOLUTIONS POOLED_CONVOLUTION MOBILE_BLOCKS NARROW_CONVOLUTIONS},
    {"transformer", "fp16", .model = TRANSFORMER_LAYER ATTENTION SHORT_SEQUENCES},
    {"transformer", "fp16", .model = FOLDED_NORM, .rivals = "hopper_row_norm,hopper_chain,mma_chain"},
    {"decoder", "fp16", .model = DECODER_STEP},
    {"recurrent", "fp16", .model = RECURRENT_LAYER},
    {"int8", "int8", .model = RESIDUAL_BLOCK OTHER_CONVOLUTIONS LINEAR},
    {"quantised", "fp16", .model = QUANTISED_BLOCK},
    {"fp8", "fp8", .model = RESIDUAL_BLOCK LINEAR},
    {"bf16", "bf16", .model = ATTENTION LINEAR},
    {"tf32", "tf32", .model = OTHER_CONVOLUTIONS ATTENTION LINEAR},
    {"fp32", "fp32", .model = ATTENTION LINEAR DOUBLE_MATMUL},
    {"linear", "fp16", .model = "rows = input 70x96\nlinear = MatMul rows ~96x72\n"},
    {0}};

#define LARGE_MATMUL "x = input 8192x4096\ny = MatMul x ~4096x4096\nz = Relu y\nw = MatMul z ~4096x8\n"

const Family timed_families[] = {
    {"matmul 8192x4096x4096", "fp16", .model = LARGE_MATMUL},
    {"matmul 8192x4096x4096", "int8", .model = LARGE_MATMUL},
    {"convolution 3x3 of 64x256x28x28", "fp16",
     .model = "x = input 64x256x28x28\ny = Conv x ~256x256x3x3 pads=1,1,1,1\nz = Conv y ~8x256x1x1\n"},
    {"attention 4x16x2048x128", "fp16", .model = "x = input 4x16x2048x128 half\ny = Attention x x x\n"},
    {"layer norm 32768x1024", "fp16", .model = "x = input 32768x1024\ny = LayerNormalization x ~1024 ~1024\n"},
    {0}};

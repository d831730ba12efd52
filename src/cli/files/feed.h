// Turns the files on the command line into the inputs of one inference after another.
#pragma once

#include "cli/files/picture_input.h"

// The files of one input. A .npz file or a data set's folder brings other inputs with it.
typedef struct Source {
  int input;
  Texts paths;
} Source;

// Item N is the Nth file of each source. A source with one file gives it to every item.
typedef struct Feed {
  Subject *subject;
  Vec(Source) sources;
  Texts items;             // the paths of the longest source
  PictureInput **pictures; // by input; NULL until it is given a picture
  bool *conversion_noted;  // by input
  bool unused_array_noted;
  Texts skipped;    // the entries of folders that hold no inputs
  bool are_samples; // and so need not have the shapes of --shape
  bool any_batch;   // arrays may have any number of rows, and each picture is a batch of one
} Feed;

typedef struct Batch {
  Tensors inputs;
  int item_count;   // above 1 only for pictures
  int picture_rows; // the batch extent if the items are pictures, else 0
} Batch;

// Each argument is NAME=PATH, or a PATH for the input named last, or else for the first.
Feed *feed_open(Subject *subject, Texts arguments);

// Reads the inference that starts with that item. A feed without files has one, with no inputs.
Batch feed_read(Feed *feed, Arena *arena, int item);

// Gives the subject the samples that --samples names, and then `inputs` if there are none. If `cover`, the engine
// will take the shapes of both.
void feed_prepare(Feed *inputs, bool cover);

// Refuses a data set's folder that has more input files than the subject has inputs.
void refuse_surplus_file(Arena *arena, const Subject *subject, const char *folder);

// Appends the tensors of a .pb file that holds the value `info`.
void read_onnx_value(Arena *arena, const char *path, const ferrule_tensor_info *info, Tensors *tensors);

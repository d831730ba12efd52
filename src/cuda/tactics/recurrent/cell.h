// Writes the functions that recurrent.cuh calls for one hidden unit.
#pragma once

#include "cuda/generic/emitter.h"
#include "cuda/tactics/recurrent/recurrence.h"

// They go into the emitter's body, whose context has the places of the loop body's inputs. `operand_type` is what the
// products round to.
void cell_write(Emitter *e, const Recurrence *r, const Placement *outputs, DType operand_type);

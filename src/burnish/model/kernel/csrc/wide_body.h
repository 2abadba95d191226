/* Defines WIDE, for the instruction set that the including file names. */
#pragma once

#include "decoding_body.h"
#include "gate_body.h"
#include "softmax_body.h"
#include "tree_body.h"

const Wide WIDE = {
    attend_decoding, gate, gate_backward, kept_gate_backward, summarise_softmax, scale_softmax, diverge,
    attend_tree, attend_tree_backward,
};

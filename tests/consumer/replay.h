#pragma once

#include <string>

// Runs the folder's model.pt forward and backward on its call.pt, which holds (seed, input, upstream gradient).
// Writes the output, the input's gradient and the parameters' gradients to result.pt.
void replay(const std::string& folder);

// Stands in for the header of this name in torch.
#include <torch/extension.h>

// Stands in for kernels that this CPU cannot run, which `supported_kernels` names but never returns.
#include "kernels/kernels.h"

namespace kt {
extern constinit const Kernels KT_ISA_TABLE{};
}

// Mamba-1's selective scan, behind kernels/cpu/recurrent.h. A part is a band of one head's rows.
#pragma once

#include <vector>

#include "kernels/cpu/recurrent.h"

namespace rondo::cpu {

int NumScanParts(const OperatorSpec& spec);

void AdvanceScanPart(const PartArguments& arguments, std::vector<float>& scratch);

}  // namespace rondo::cpu

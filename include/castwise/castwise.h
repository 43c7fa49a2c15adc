// castwise: automatic mixed precision for libtorch.
#pragma once

#include "castwise/engine.h"
#include "castwise/rule.h"

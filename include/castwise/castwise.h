// castwise: automatic mixed precision for libtorch.
#pragma once

#include "castwise/autocast.h"
#include "castwise/engine.h"
#include "castwise/grad_scaler.h"
#include "castwise/linear4bit.h"
#include "castwise/rule.h"

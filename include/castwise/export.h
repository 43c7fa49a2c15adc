#pragma once

#define CASTWISE_API __attribute__((visibility("default")))

#pragma once

#define LEANOPS_API __attribute__((visibility("default")))

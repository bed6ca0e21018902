#include "replay.h"

int main(int argc, char** argv) {
  for (int i = 1; i < argc; ++i) replay(argv[i]);
}

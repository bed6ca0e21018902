leanops_add_sources(
  SOURCES adapters.cpp attention.cpp description.cpp linear_4bit.cpp plan.cpp recorder.cpp recording.cpp replay.cpp
          steps.cpp tape.cpp ../../autograd/plan.cpp)

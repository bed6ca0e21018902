include_guard()

# Stops with the arguments as one line. CMake does not wrap a message that starts with a space.
function(leanops_stop text)
  string(CONCAT rest ${ARGN} "")
  message(FATAL_ERROR " ${text}${rest}")
endfunction()

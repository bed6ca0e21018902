include_guard()

# Stops with a message of one line, given in one part or two. CMake does not wrap a message that starts with a space.
function(leanops_stop text)
  if(ARGC GREATER 1)
    string(APPEND text "${ARGV1}")
  endif()
  message(FATAL_ERROR " ${text}")
endfunction()

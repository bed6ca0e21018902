# Ways to fetch a dependency. Each unpacks it into `folder`, or says why it could not and leaves no folder. None
# does anything if the folder exists, so that a list of them stops at the first that works.

set(LEANOPS_RELEASES_URL "https://github.com" CACHE STRING "Where the dependencies' release archives come from")
mark_as_advanced(LEANOPS_RELEASES_URL)

# Unpacks beside `folder` first, so that an interrupted run leaves nothing that looks whole.
function(leanops_unpack folder archive sha256)
  file(SHA256 "${archive}" actual)
  if(actual STREQUAL sha256)
    file(ARCHIVE_EXTRACT INPUT "${archive}" DESTINATION "${folder}.part/unpacked")
    file(RENAME "${folder}.part/unpacked" "${folder}")
  else()
    message(STATUS "leanops: ${archive} has SHA-256 ${actual}, not ${sha256}, so it is not used")
  endif()
endfunction()

# Runs a package manager's download command in an empty folder, and sets `result` to the file that came, or to nothing.
function(leanops_run_download result folder)
  file(REMOVE_RECURSE "${folder}.part")
  file(MAKE_DIRECTORY "${folder}.part")
  execute_process(COMMAND ${ARGN} WORKING_DIRECTORY "${folder}.part" TIMEOUT 120
    RESULT_VARIABLE failure OUTPUT_QUIET ERROR_VARIABLE errors ERROR_STRIP_TRAILING_WHITESPACE)
  set(file "")
  if(failure)
    string(REGEX MATCH "[^\n]+$" last_line "${failure}\n${errors}")
    message(STATUS "leanops: no download through ${ARGV2}: ${last_line}")
  else()
    file(GLOB file "${folder}.part/*")
  endif()
  set(${result} "${file}" PARENT_SCOPE)
endfunction()

# A wheel, from the index that pip is set up to use. Nothing is installed, and none of its code runs.
function(leanops_fetch_wheel folder requirement sha256)
  if(EXISTS "${folder}")
    return()
  endif()
  foreach(python IN ITEMS ${Python_EXECUTABLE} python3)
    leanops_run_download(wheel "${folder}" "${python}" -m pip download --no-deps --only-binary=:all: --no-input
      --disable-pip-version-check --retries=1 --timeout=15 --dest=. "${requirement}")
    if(wheel)
      leanops_unpack("${folder}" "${wheel}" ${sha256})
      break()
    endif()
  endforeach()
  file(REMOVE_RECURSE "${folder}.part")
endfunction()

# A Debian or Ubuntu package, which apt checks against its signed index. Nothing is installed, so it needs no root.
function(leanops_fetch_deb folder name)
  if(EXISTS "${folder}")
    return()
  endif()
  leanops_run_download(package "${folder}" apt-get download "${name}")
  if(package)
    execute_process(COMMAND dpkg-deb --extract "${package}" "${folder}.part/unpacked" COMMAND_ERROR_IS_FATAL ANY)
    file(RENAME "${folder}.part/unpacked" "${folder}")
  endif()
  file(REMOVE_RECURSE "${folder}.part")
endfunction()

# The makers' own archive, at `path` under LEANOPS_RELEASES_URL.
function(leanops_fetch_release folder path sha256)
  if(EXISTS "${folder}")
    return()
  endif()
  file(DOWNLOAD "${LEANOPS_RELEASES_URL}/${path}" "${folder}.part/archive" TIMEOUT 60 STATUS status)
  list(POP_FRONT status failure)
  if(failure)
    message(STATUS "leanops: no download from ${LEANOPS_RELEASES_URL}: ${status}")
  else()
    leanops_unpack("${folder}" "${folder}.part/archive" ${sha256})
  endif()
  file(REMOVE_RECURSE "${folder}.part")
endfunction()

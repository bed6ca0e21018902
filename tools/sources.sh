#!/usr/bin/env bash
# usage: tools/sources.sh EXTENSION...
# Lists the project's files with these extensions, committed or not.
set -euo pipefail

git ls-files --cached --others --exclude-standard -- "${@/#/*.}" | while read -r file; do
  if [[ -e $file ]]; then echo "$file"; fi
done

#!/usr/bin/env bash
# Checks that an object uses VNNI and has no instruction with the EVEX prefix, 62, which AVX-VNNI's processors
# may lack. The same mnemonics have both encodings, and a processor with AVX-512 runs either.
# Usage: check_vex.sh OBJECT
set -euo pipefail
objdump -d "$1" | awk -F '\t' -v object="$1" '
  $3 ~ /vpdp/ { ++products }
  $3 != "" && $2 ~ /^62 / && ++evex <= 10 { print }
  END {
    printf "%s: %d products of VNNI, %d instructions with EVEX\n", object, products, evex
    exit evex > 0 || products == 0
  }'

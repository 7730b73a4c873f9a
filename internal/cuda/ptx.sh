#!/bin/sh
# ptx.sh NAME compiles NAME.cu to NAME.ptx with nvcc, and stamps it with the source's hash.
# A driver refuses PTX of a newer toolkit, so this claims an old version; ptxas checks the claim.
set -eu
{
	echo "// Code generated from $1.cu by nvcc. DO NOT EDIT."
	echo "// sha256 $(sha256sum <"$1.cu" | cut -d' ' -f1)"
	nvcc -ptx -O3 -fmad=false -arch=compute_70 -Wno-deprecated-gpu-targets -o /dev/stdout "$1.cu" |
		sed -e '/^\/\//d' -e '/^$/d' -e 's/^\.version .*/.version 7.0/'
} >"$1.ptx"
ptxas -arch=sm_80 -o /dev/null "$1.ptx"

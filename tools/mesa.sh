#!/usr/bin/env bash
# Runs a program with Mesa 25's Rusticl, on the CPU, as its only OpenCL driver:
#     tools/mesa.sh .venv/bin/python -m pytest tests/test_conformance.py
# Rusticl is the compiler that AMD and Intel cards get from Mesa. The first call unpacks Debian 13's packages into
# .venv/mesa, from the mirror that this Debian machine uses; nothing is installed. They need their own C library, so
# the program must be a binary, and the processes that it starts cannot load the driver.
set -euo pipefail
mesa="$(cd "$(dirname "$0")/.." && pwd)/.venv/mesa"
libraries="$mesa/usr/lib/$(uname -m)-linux-gnu"

download() {
    local mirror
    mirror=$(. /etc/os-release && apt-get indextargets --no-release-info --format '$(REPO_URI)' "Release: $VERSION_CODENAME")
    mkdir -p "$mesa"/apt/{lists,archives}/partial
    echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] ${mirror%%$'\n'*} trixie main" >"$mesa/apt/trixie.list"
    cat >"$mesa/apt/settings" <<END
Dir::Etc { SourceList "$mesa/apt/trixie.list"; SourceParts "-"; };
Dir::State { Lists "$mesa/apt/lists"; Status "/dev/null"; };
Dir::Cache "$mesa/apt";
APT { Install-Recommends "false"; Sandbox::User "$(id -un)"; };
Debug::NoLocking "true";
END
    apt-get -qq -c "$mesa/apt/settings" update
    apt-get -qq -c "$mesa/apt/settings" install --download-only mesa-opencl-icd
}

if [ ! -f "$mesa/vendors/rusticl.icd" ]; then
    rm -rf "$mesa"
    download >&2
    find "$mesa/apt/archives" -name '*.deb' -exec dpkg-deb --extract {} "$mesa" \;
    rm -r "$mesa/apt"
    # The driver has two absolute paths built in. Others of the same lengths lead through descriptor 9 to this folder.
    ln -s usr/lib/clc "$mesa/cl"
    ln -s usr/lib/llvm-19 "$mesa/llvm19"
    sed -i --follow-symlinks -e 's,/usr/lib/clc/,/dev/fd/9/cl/,g' -e 's,/usr/lib/llvm-19,/dev/fd/9/llvm19,g' \
        "$libraries/libRusticlOpenCL.so.1"
    mkdir "$mesa/vendors"
    echo libRusticlOpenCL.so.1 >"$mesa/vendors/rusticl.icd"
fi

export OCL_ICD_VENDORS="$mesa/vendors" RUSTICL_ENABLE=llvmpipe TFLRUN_DEVICE=llvmpipe
exec "$libraries"/ld-linux-*.so.? --library-path "$libraries" "$@" 9<"$mesa"

#!/usr/bin/env bash
# Makes a base image from what this machine has, for building where no image registry is in reach.
#
#   docker/base.sh NAME             Debian 12 and the python3 on the PATH, for Dockerfile.cpu
#   docker/base.sh NAME TOOLKIT     the same and a CUDA toolkit, such as /usr/local/cuda, for Dockerfile
#
# Run it as root, with buildah and debootstrap. Then: make image BASE=NAME
set -euo pipefail
refuse() {
    echo "error: $1" >&2
    exit 2
}
(($# == 1 || $# == 2)) || refuse "usage: docker/base.sh NAME [TOOLKIT]"
name=$1 toolkit=${2:-}

# Debian 12's own Python is too old for megarl.
python=$(python3 -c 'import sys; print(sys.base_prefix if sys.version_info >= (3, 12) else "")')
[[ $python && $python != /usr ]] || refuse "python3 must be 3.12 or later, in a folder of its own, as pyenv or uv installs it"
for file in bin/nvcc include/cublas_v2.h lib64/stubs/libcuda.so; do
    [[ -z $toolkit || -e $toolkit/$file ]] || refuse "$toolkit is not a whole CUDA toolkit: it has no $file"
done

root=$(mktemp -d)
trap 'rm -rf --one-file-system "$root"' EXIT
chmod 755 "$root"
debootstrap --variant=minbase --include=ca-certificates,g++,make,libffi8,libreadline8,libsqlite3-0 bookworm "$root"
rm "$root"/var/cache/apt/archives/*.deb
cp -a "$python/." "$root/usr/local/"

# The image trusts the certificates that this machine does, such as that of a package mirror.
certificates=/usr/local/share/host-certificates.pem
cp /etc/ssl/certs/ca-certificates.crt "$root$certificates"
settings=(--env SSL_CERT_FILE="$certificates" --env REQUESTS_CA_BUNDLE="$certificates" --env PIP_CERT="$certificates")
path=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin

if [[ $toolkit ]]; then # where NVIDIA's image has it, and found in the same ways
    cp -a "$toolkit/." "$root/usr/local/cuda"
    echo /usr/local/cuda/lib64 >"$root/etc/ld.so.conf.d/cuda.conf"
    path=/usr/local/cuda/bin:$path
    settings+=(--env LD_LIBRARY_PATH=/usr/local/cuda/lib64 --env LIBRARY_PATH=/usr/local/cuda/lib64/stubs)
fi
ldconfig -r "$root"

container=$(buildah from scratch)
buildah add --quiet "$container" "$root" /
buildah config --env PATH="$path" "${settings[@]}" "$container"
buildah commit --quiet --rm "$container" "$name"

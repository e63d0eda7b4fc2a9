# shellcheck shell=bash
# Gets what a build needs: a C compiler, the headers of the verbs and of OpenSSL, libclang and Rust. Source packages.sh first.

rust_version=1.95

rust_is_recent() {
  local version
  command -v cargo >/dev/null && version=$(rustc --version 2>/dev/null) || return 1
  version=${version#rustc }
  printf '%s\n' "$rust_version" "${version%% *}" | sort -CV
}

install_rustup() {
  if [[ -n $(offered_version rustup) ]] && ! is_installed rustc; then
    install_packages rustup
  else
    install_packages curl
    curl --proto '=https' -sSf https://sh.rustup.rs | sh -s -- -y --no-modify-path --default-toolchain none >&2
  fi
}

need_rust() {
  local offered
  if rust_is_recent; then return; fi
  PATH=${CARGO_HOME:-$HOME/.cargo}/bin:$PATH
  if rust_is_recent; then return; fi
  if ! command -v rustup >/dev/null; then
    refresh_lists
    offered=$(offered_version rustc-web)
    # rustc-web cannot be installed beside rustc.
    if dpkg --compare-versions "${offered:-0}" ge "$rust_version" && ! is_installed rustc; then
      install_packages rustc-web cargo-web
      return
    fi
    install_rustup
  fi
  # The user's default toolchain stays as it is.
  export RUSTUP_TOOLCHAIN=$rust_version
  hash -r
  rust_is_recent || rustup toolchain install --profile minimal --no-self-update "$rust_version" >&2
  rust_is_recent || die "found no Rust $rust_version or later; install one from https://rustup.rs"
}

need_rust_linters() {
  if cargo fmt --version &>/dev/null && cargo clippy --version &>/dev/null; then return; fi
  if command -v rustup >/dev/null; then
    rustup component add rustfmt clippy >&2
  elif is_installed rustc-web; then
    install_packages rustfmt-web rust-web-clippy
  else
    install_packages rustfmt rust-clippy
  fi
}

install_libclang() { install_packages "libclang1-$1" "libclang-common-$1-dev"; }

# bindgen loads the newest libclang that it finds, so that one needs its headers.
need_libclang() {
  local version
  version=$({ dpkg-query -W -f '${db:Status-Status} ${Package}\n' 'libclang1-*' 2>/dev/null || true; } |
    sed -En 's/^installed libclang1-([0-9]+).*/\1/p' | sort -n | tail -1)
  if [[ -z $version ]]; then
    refresh_lists
    version=$(apt-cache depends libclang-dev | sed -En 's/.*Depends: libclang-([0-9]+)-dev/\1/p')
  fi
  install_libclang "$version"
}

need_build_tools() {
  install_packages ca-certificates gcc libc6-dev libibverbs-dev librdmacm-dev libssl-dev pkg-config
  need_libclang
  need_rust
}

# build_release CHECKOUT: sets $tiderace to the program's path.
build_release() {
  (cd "$1" && cargo build --locked --release --bin tiderace)
  tiderace=$(target_dir "$1")/release/tiderace
  export tiderace
}

target_dir() {
  (cd "$1" && cargo metadata --no-deps --format-version 1) | sed -E 's/.*"target_directory":"([^"]*)".*/\1/'
}

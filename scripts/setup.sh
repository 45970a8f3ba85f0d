# Every shell script here sources this file. It sets $root and $bin, and defines set_up.
root=$(CDPATH='' cd -P -- "$(dirname -- "$0")/.." && pwd)
bin=$root/.venv/bin

set_up() {
    for python in "$bin/python" python3 python3.14 python3.13 python3.12 python3.11 python; do
        if "$python" -S -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
            "$python" "$root/scripts/setup_venv.py" "$@"
            return
        fi
    done
    echo "error: llmrun needs Python 3.11 or later, and none is on the PATH. Install one and run this again." >&2
    return 1
}

# Sourced by the other scripts. `prepare_environment [EXTRA]` sets $python to an interpreter that
# has UTL: $UTL_PYTHON if set, or else that of the project's .venv, which it creates or updates.

project=$(CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]}")/.." && pwd)
python_version=$(tr -d '[:space:]' <"$project/.python-version")

# probe_python OPERATOR COMMAND...: print the executable of the interpreter that COMMAND starts, if
# its version is `==` or `>=` $python_version. Fail otherwise.
probe_python() {
    local condition="sys.version_info[:2] $1 (${python_version/./, })"
    "${@:2}" -c "import sys; sys.stdout.write(sys.executable); sys.exit(not $condition)" 2>/dev/null
}

# Set $base_python to Python $python_version, which has every optional dependency, or else to a
# later version. A pyenv shim resolves to .python-version inside the project, and to the user's
# global version outside it, so both directories are tried.
find_base_python() {
    local operator directory command
    for operator in == '>='; do
        for directory in "$project" /; do
            for command in "python$python_version" python3 python python3.15 "py -$python_version" py; do
                base_python=$(cd "$directory" && probe_python "$operator" $command) && return 0
            done
        done
    done
    echo "Error: UTL needs Python $python_version or later, and none is on PATH. Install it from" \
        "https://www.python.org/downloads/, or with \`uv python install $python_version\` or" \
        "\`pyenv install $python_version\`." >&2
    exit 1
}

# A virtual environment has its interpreter in Scripts on Windows, and in bin elsewhere.
find_venv_python() {
    python=$project/.venv/Scripts/python.exe
    [[ -x $python ]] || python=$project/.venv/bin/python
}

# Create .venv, or recreate it if its interpreter is missing or too old.
ensure_venv() {
    if ! probe_python '>=' "$python" >/dev/null; then
        find_base_python
        echo "Creating $project/.venv with $base_python (once; PyTorch is a large download)" >&2
        "$base_python" -m venv --clear "$project/.venv"
        find_venv_python
    fi
    "$python" -c 'import pip' 2>/dev/null || "$python" -m ensurepip >&2
}

prepare_environment() {
    local extra=${1:-} stamp_file expected_stamp
    python=${UTL_PYTHON:-}
    [[ -z $python ]] || return 0

    find_venv_python
    stamp_file=$project/.venv/installed${extra:+-$extra}
    expected_stamp="$project $(cat "$project/pyproject.toml" "$project/setup.py" | cksum)"
    [[ -x $python && -f $stamp_file && $(<"$stamp_file") == "$expected_stamp" ]] && return 0

    ensure_venv
    (cd "$project" && "$python" -m pip install --no-compile --editable ".${extra:+[$extra]}" >&2)
    echo "$expected_stamp" >"$stamp_file"
}

# Not `python -m utl`: a directory named utl in the working directory would shadow the package.
run_utl() {
    exec "$python" -c 'import sys; sys.path = [p for p in sys.path if p]; import utl.__main__' "$@"
}

# run_bench DATASET|DIRECTORY SHOTS [options]: `utl bench`, through the CoOp checkout in $COOP if that is set.
run_bench() {
    prepare_environment ${COOP:+dassl}
    run_utl bench "$@" ${COOP:+--coop "$COOP"}
}

# bench_method METHOD [DATASET|DIRECTORY] [SHOTS] [options]: by default, digits with 16 shots.
bench_method() {
    local method=$1 dataset=digits shots=16
    shift
    if [[ $# -gt 0 && $1 != --* ]]; then dataset=$1 && shift; fi
    if [[ $# -gt 0 && $1 != --* && $1 != [A-Z]*.* ]]; then shots=$1 && shift; fi
    run_bench "$dataset" "$shots" --method "$method" "$@"
}

"""Stands in for a program of another CUDA toolkit."""


def fake_tool(path, version):
    """It tells its version, and fails at anything else. Returns the file that lists such calls."""
    calls = path.with_suffix(".calls")
    release = version.rpartition(".")[0]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"""#!/bin/sh
[ "$1" = --version ] && echo "Cuda compilation tools, release {release}, V{version}" && exit
echo "$@" >> '{calls}'
echo "{path.name} fatal: Unsupported .version" >&2
exit 255
""")
    path.chmod(0o755)
    return calls

"""The reader of scripts, against bash itself."""

import json
import subprocess
import sys

import pytest

from orchestrator.importers.readers.commands.shell.script import Script, Walk
from orchestrator.importers.readers.commands.shell.variables import Variables
from orchestrator.spec.diagnostics import InputError, Origin
from tests.support.system import require

SHOW = "import json, os, sys; print(json.dumps([sys.argv[1:], os.environ.get('E')]))"


def followed(text, **given):
    walk = Walk()
    script = Script(walk, Variables(walk.unknowns, given))
    script.follow(text, Origin("s.sh", 1))
    return walk, [command for command in script.commands if command.words[0] == "show"]


@pytest.mark.parametrize(
    "text",
    [
        r"""a='x  y'; show $a "$a" '$a' \$a "\"$a\"" ${a}z "" a\ b {\"k\":1} é""",
        "show a \\\n  b\\\nc --d=\\\n1",
        'a=; show ${a:-x y} "${b-1 2}" ${a-no} ${a:+no} ${c:=3} $c ${c:+--n "$c $c"}',
        'a=(1 "2 3"); a+=(4); e=(); show "${a[@]}" ${#a[@]} "${a[*]}" ${a[1]} "${e[@]}" ${!a[@]}',
        "declare -A m=([x]=1 [y]=2); k=y; n=k; show ${m[$k]} ${!n}",
        "p=/m/org/name.v2; show ${p##*/} ${p%.*} ${p//m/M} ${p^^} $(basename $p) `echo hi`",
        "n=7; show $((n * 2 + $n / 2)) $((n > 3 ? 1 : 0)) $((n % 4)); ((n++)); ((n += 2)); show $n",
        "for i in 1 {2..3} $(seq 4 2 8); do [ $i = 2 ] && continue; show $i; [ $i = 6 ] && break; done",  # noqa: E501
        "n=2; for ((i = 0; i < n; i++)); do E=$i show; done; while [ $n -gt 0 ]; do n=$((n-1)); show $n; done",  # noqa: E501
        'a=2; if [ $a -lt 2 ]; then show 1; elif [[ $a == 2* && -z "$b" ]]; then show 2; else show 3; fi',  # noqa: E501
        "r=dec; case $r in pre*) show 1;; x|dec) show 2;; *) show 3;; esac",
        'f() { local a=$1; shift; show $a "$@" $#; return; show no; }; a=0; E=5 f 1 "2 3"; show $a',
        "export E=1; (export E=2; show); show; unset E; show; E=3; show",
        'c="show \'a b\'"; c+=" c"; eval "$c"',
        "IFS=, read -ra h <<< 'a,b'; read x y <<< '1 2'; show ${h[1]} $y",
        "v=1; t=$(cat <<EOF\n  $v \\$v\nEOF\n); show $t",
        'X=0; test "$X" = 1 && show no; [ ! "$X" = 1 ] && show 1; f() { [ $X = 1 ]; }; f || show 2',
        "show {a,b} n{0..6..2} {3..1} $(seq 3 -1 0); H=a,b; IFS=,; for h in $H; do show $h; done",
        'set -a; E=1; set +a; show; set -- a "b c"; for p; do show "$p"; done; shift; show "$@"',
        "f() { declare a=2; declare -gx E=1; }; a=1; f; read x y <<< '4 5 6'; show $a $x $y",
        "true && show a 2>/dev/null --b; show http://x$:1 | cat",
    ],
)
def test_it_gives_each_command_what_bash_does(text, tmp_path):
    define = f'show() {{ {sys.executable} -IS -c "{SHOW}" "$@"; }}\n'
    bash = [require("bash"), "-c", define + text]
    printed = subprocess.check_output(bash, env={"LC_ALL": "C.UTF-8"}, cwd=tmp_path, text=True)
    ours = [[x.words[1:], (x.env | x.inline).get("E")] for x in followed(text)[1]]
    assert ours == list(map(json.loads, printed.splitlines()))


@pytest.mark.parametrize(
    ("text", "line", "why", "variable"),
    [
        ("\nshow $A", 2, "is not set", "A"),
        ("A=$(hostname)\nB=x$A\nshow $B", 1, "a command's output", "A"),
        ("\nA=$((B + 1))\nshow $A", 2, "needs B", "B"),
        ("A=1\nif [ $B -gt 1 ]; then A=2; fi\nshow $A", 2, "cannot be decided", "B"),
        ("A=(1)\n[ -f x ] && A+=(2)\nshow ${A[@]}", 2, "cannot be decided", "A"),
        ("A=abc\nshow ${A:0:1}", 2, "orch cannot evaluate", ""),
        ("f() { if [ -d x ]; then A=8; return; fi; A=2; }; f; show $A", 1, "be decided", "A"),
        ("A=1\nls | grep -q x && A=2\nshow $A", 2, "cannot be decided", "A"),
        ("A=1\nlet A=A*4\nshow $A", 2, "only when the script runs", "A"),
        ("read A\nshow $A", 1, "only when the script runs", "A"),
    ],
)
def test_what_is_not_known_keeps_the_line_of_its_cause(text, line, why, variable):
    walk, (command,) = followed(text)
    (unknown,) = walk.unknowns.within("".join(command.words))
    assert (unknown.origin.line, unknown.variable) == (line, variable)
    assert why in unknown.why


def test_a_branch_that_only_complains_changes_nothing():
    text = "A=1; if [ ! -d x ]; then A=2; exit 1; fi; [ -z $B ] && exit 1; show $A"
    assert followed(text)[1][0].words == ["show", "1"]


@pytest.mark.parametrize(
    "text",
    [
        "a=xx; for i in {1..99}; do a=$a$a; done",
        "for i in {1..999}; do for j in {1..999}; do :; done; done",
    ],
)
def test_a_script_without_end_is_refused(text):
    with pytest.raises(InputError, match="exceeds the limit"):
        followed(text)


def test_a_loop_or_a_recursion_without_end_is_followed_once():
    assert len(followed("f() { show; f; }; f; while true; do show; done")[1]) == 2

# Works git: commits, merges with conflicts, packing, searching, errors, and a broken pipe.
# $1 is a folder of text files.
export GIT_CONFIG_GLOBAL=/dev/null GIT_CONFIG_SYSTEM=/dev/null
export GIT_AUTHOR_NAME=a GIT_AUTHOR_EMAIL=a@example.org GIT_AUTHOR_DATE='2020-01-01 00:00 +0000'
export GIT_COMMITTER_NAME=a GIT_COMMITTER_EMAIL=a@example.org GIT_COMMITTER_DATE="$GIT_AUTHOR_DATE"
git init -q -b main --template= repository && cd repository || exit
cp "$1"/*.py . && git add . && git commit -qm first
for word in self return import None def else; do
    git checkout -qb "$word" main
    sed -i "s/\\b$word\\b/${word}_/" [a-f]*.py && git commit -qam "$word"
done
git checkout -q main
for word in else def self; do git merge "$word" -m merge || git merge --abort; done
git rebase -q main import || git rebase --abort
git -c pack.threads=2 repack -adfq && git fsck --strict
git log --all --graph --stat --format='%H %T %s'
git diff --histogram --word-diff main None | git hash-object --stdin
git blame argparse.py | git hash-object --stdin
git grep --threads=3 -cE 'raise [A-Z]\w+Error'
git archive main | git hash-object --stdin
git log -p --all | head -3
git show missing || git checkout missing || git config --get-regexp '('
echo done

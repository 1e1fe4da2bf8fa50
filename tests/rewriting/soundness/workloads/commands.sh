# Works Redis, on a socket in the current folder: each type, scripts that fail, saving in a child,
# the watchdog's signal, and SIGTERM.
redis-server --port 0 --unixsocket socket --dir . --logfile log --enable-debug-command yes &
server=$!
trap 'kill -9 $server 2>/dev/null' EXIT
ask() { env -u LD_PRELOAD redis-cli -s socket "$@"; }
until ask ping > /dev/null 2>&1; do kill -0 $server || exit; sleep 0.1; done
ask eval "for i = 1, 40000 do
    local key = 'k' .. i % 97
    redis.call('rpush', 'l' .. key, i); redis.call('hincrbyfloat', 'h' .. key, i % 300, i / 8)
    redis.call('zadd', 'z' .. key, i * 7919 % 1009, i); redis.call('sadd', 's' .. key, i % 700)
    redis.call('pfadd', 'p', i); redis.call('xadd', 'x', i .. '-1', 'f', cjson.encode({i, key}))
    redis.call('setbit', 'b', i * 31 % 99991, 1); pcall(error, i); redis.pcall('incr', 'l' .. key)
end" 0
ask << 'END'
zunionstore union 3 zk1 zk2 zk3 weights 1 2 3
zrange union 0 20 withscores
sort lk5 desc limit 0 9
sintercard 2 sk1 sk2
pfcount p
bitcount b
xrange x 100 105
geoadd g 13.36 38.11 a 15.08 37.50 b
geodist g a b km
eval "return nothing.here" 0
eval "syntax error" 0
multi
incr lk1
set a 1
exec
config set watchdog-period 200
debug sleep 0.5
config set watchdog-period 0
debug digest
debug reload
debug digest
bgsave
END
until ask info persistence | grep -q 'rdb_bgsave_in_progress:0'; do kill -0 $server || exit; sleep 0.1; done
ask info persistence | grep rdb_last_bgsave_status
kill $server; wait $server; echo "status $?"
grep -q 'WATCHDOG TIMER EXPIRED' log && echo 'the watchdog barked'

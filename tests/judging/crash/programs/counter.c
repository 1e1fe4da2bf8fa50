/* usage: counter serve replies-first|slow, or counter ask reads|polls|waits-for-close.
 * A server that counts each `add`, and a client that connects once for each line. */
#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>

#include "pool.h"

static const struct sockaddr_un address = {AF_UNIX, "counter.socket"};

static int serve(const char *habit) {
    uint64_t *count = map_pool("pool");
    int listener = socket(AF_UNIX, SOCK_STREAM, 0), is_early = !strcmp(habit, "replies-first");
    unlink(address.sun_path);
    if (bind(listener, (const void *)&address, sizeof address) || listen(listener, 1))
        return 9;
    char verb;
    for (int peer; (peer = accept(listener, NULL, NULL)) >= 0; close(peer))
        while (read(peer, &verb, 1) == 1) {
            if (!is_early)
                usleep(60000);
            store(count, *count + (verb == 'a'));
            if (is_early)
                dprintf(peer, "%lu\n", *count);
            clflush(count);
            if (!is_early)
                dprintf(peer, "%lu\n", *count);
        }
    return 9;
}

static int ask(const char *habit) {
    for (char line[80]; fgets(line, sizeof line, stdin); fflush(stdout)) {
        int server = socket(AF_UNIX, SOCK_STREAM, 0),
            awaits_end = !strcmp(habit, "waits-for-close");
        if (connect(server, (const void *)&address, sizeof address) || write(server, line, 1) != 1)
            return 9;
        if (!strcmp(habit, "polls"))
            poll(&(struct pollfd){.fd = server, .events = POLLIN}, 1, -1);
        if (awaits_end)
            shutdown(server, SHUT_WR);
        printf("%.*s", (int)read(server, line, sizeof line), line);
        if (awaits_end && read(server, line, 1) != 0)
            return 9;
        /* The server closes its end only once the next line has come. */
        if (!awaits_end && fflush(stdout) == 0)
            ungetc(getchar(), stdin);
        close(server);
    }
    return 0;
}

int main(int count, char **words) {
    return count != 3 ? 9 : *words[1] == 's' ? serve(words[2]) : ask(words[2]);
}

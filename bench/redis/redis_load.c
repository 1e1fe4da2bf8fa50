/* Sends a file of YCSB operations to Redis, and prints how many it did in a second.
 * Usage: redis_load SOCKET FILE CLIENTS
 *
 * Each client has one request open at a time. A value has 1,000 bytes, as YCSB's records do. */
#include <err.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <time.h>
#include <unistd.h>

#include "driver.h"

enum { VALUE_BYTES = 1000, MOST_CLIENTS = 256, MAGIC_BYTES = 8 };

static struct client {
    struct operation operation;
    char reply[2 * VALUE_BYTES];
    size_t received;
} clients[MOST_CLIENTS];

static void request(int server, const struct operation *operation) {
    char text[2 * VALUE_BYTES];
    bool reads = operation->action == READ || operation->action == READ_MODIFY_WRITE;
    int size = sprintf(text, "*%d\r\n$3\r\n%s\r\n$16\r\n%016lx\r\n", reads ? 2 : 3,
                       reads ? "GET" : "SET", operation->key);
    if (!reads)
        size +=
            sprintf(text + size, "$%d\r\n%*lu\r\n", VALUE_BYTES, VALUE_BYTES, operation->argument);
    if (write(server, text, size) != size)
        err(1, "cannot send");
}

/* Whether the reply is now whole. A read may overtake another client's insert, and find nothing. */
static bool receive(int server, struct client *client) {
    char *reply = client->reply;
    ssize_t size = read(server, reply + client->received, sizeof client->reply - client->received);
    if (size <= 0 || reply[0] == '-')
        errx(1, "the server failed: %.80s", reply);
    client->received += size;
    bool has_value = reply[0] == '$' && reply[1] != '-';
    return reply[client->received - 1] == '\n' && (!has_value || client->received > VALUE_BYTES);
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

int main(int argc, char **argv) {
    int count = argc == 4 ? atoi(argv[3]) : 0, busy = 0;
    FILE *file = count > 0 && count <= MOST_CLIENTS ? fopen(argv[2], "rb") : NULL;
    if (!file || fseek(file, MAGIC_BYTES, SEEK_SET) != 0)
        errx(2, "usage: redis_load SOCKET FILE CLIENTS");
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path, sizeof address.sun_path, "%s", argv[1]);
    struct pollfd servers[MOST_CLIENTS];
    long done = 0;
    double started = now();
    for (; busy < count && fread(&clients[busy].operation, sizeof(struct operation), 1, file);
         busy++) {
        servers[busy] = (struct pollfd){socket(AF_UNIX, SOCK_STREAM, 0), POLLIN, 0};
        if (connect(servers[busy].fd, (struct sockaddr *)&address, sizeof address) != 0)
            err(1, "%s", argv[1]);
        request(servers[busy].fd, &clients[busy].operation);
    }
    for (count = busy; busy && poll(servers, count, -1) > 0;)
        for (int n = 0; n < count; n++) {
            struct operation *operation = &clients[n].operation;
            if (!servers[n].revents || !receive(servers[n].fd, &clients[n]))
                continue;
            clients[n].received = 0;
            if (operation->action == READ_MODIFY_WRITE) {
                operation->action = UPDATE;
            } else if (done++, !fread(operation, sizeof *operation, 1, file)) {
                servers[n].fd = -1;
                busy--;
                continue;
            }
            request(servers[n].fd, operation);
        }
    printf("%.0f\n", done / (now() - started));
    return 0;
}

/* A heated tank that calls asyncrl for its heater's power. It needs only the C library.
 *
 *   cc -O2 -o plant examples/plant.c -lm
 *   asyncrl train --simulators 7471 --algo xqc --dir runs/plant --stop steps=5000 &
 *   ./plant 7471 runs/plant/simulators/token
 *
 * The same program then runs under the trained policy:
 *
 *   asyncrl serve runs/plant &
 *   ./plant 7470 runs/plant/serve/token 10
 *
 * A third argument is how many episodes to play. An interlock cuts the heater above 90 degrees, and
 * the plant says so. Whenever the server is gone, the plant calls again and goes on where it was.
 */
#include <arpa/inet.h>
#include <math.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { STEPS = 50 };

/* ---- As much of msgpack as this needs. Numbers are big-endian. ---- */

static unsigned char request[512];
static size_t length;

static void put(int byte) { request[length++] = (unsigned char)byte; }
static void put_map(int entries) { put(0x80 | entries); }
static void put_list(int entries) { put(0x90 | entries); }
static void put_flag(int flag) { put(flag ? 0xc3 : 0xc2); }

static void put_text(const char *text) { /* Of up to 255 bytes. */
    put(0xd9);
    put((int)strlen(text));
    while (*text) put(*text++);
}

static void put_number(double number) {
    uint64_t bits;
    memcpy(&bits, &number, sizeof bits);
    put(0xcb);
    for (int shift = 56; shift >= 0; shift -= 8) put((int)(bits >> shift));
}

static FILE *server;

static uint64_t get_whole(int bytes) {
    uint64_t value = 0;
    while (bytes--) value = value << 8 | (unsigned char)getc(server);
    return value;
}

/* Read one value of any depth. Keep its last float in `number`, and its last text in `text`. */
static void get_value(double *number, char text[static 1024]) {
    int tag = getc(server);
    if (tag >= 0x80 && tag <= 0x9f) { /* A short map or list. */
        int parts = tag < 0x90 ? 2 * (tag & 0xf) : tag & 0xf;
        while (parts--) {
            get_value(number, text);
            if (tag < 0x90 && parts % 2 && strcmp(text, "error") == 0) {
                get_value(number, text);
                fprintf(stderr, "the server says: %s\n", text);
                exit(1);
            }
        }
    } else if ((tag >= 0xa0 && tag <= 0xbf) || tag == 0xd9 || tag == 0xda) {
        size_t size = tag < 0xd9 ? (size_t)(tag & 0x1f) : get_whole(tag - 0xd8), kept = 0;
        while (size--) {
            int letter = getc(server);
            if (kept < 1023) text[kept++] = (char)letter;
        }
        text[kept] = 0;
    } else if (tag == 0xcb) {
        uint64_t bits = get_whole(8);
        memcpy(number, &bits, sizeof bits);
    } /* All else that the server sends this client is one byte long. */
}

/* ---- The connection. ---- */

/* Send the request and read its reply. Return 0 if the server has gone. */
static int exchange(double *action) {
    char text[1024];
    size_t size = length;
    length = 0;
    if (write(fileno(server), request, size) != (ssize_t)size) return 0;
    get_value(action, text);
    return !feof(server) && !ferror(server);
}

static void put_box(int size, double low, double high) {
    put_map(4);
    put_text("type"), put_text("Box");
    put_text("shape"), put_list(1), put(size);
    put_text("low"), put_number(low);
    put_text("high"), put_number(high);
}

/* Connect, send the token, and declare the spaces. Return 0 if that has to be tried again. */
static int call(int port, const char *token_file) {
    char token[256];
    FILE *file = fopen(token_file, "r");
    int has_token = file && fscanf(file, "%255s", token) == 1;
    if (file) fclose(file);
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons(port)};
    address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    if (server) fclose(server);
    server = fdopen(socket(AF_INET, SOCK_STREAM, 0), "r");
    if (!has_token || connect(fileno(server), (struct sockaddr *)&address, sizeof address)) return 0;

    double unused;
    put_map(1), put_text("token"), put_text(token);
    if (!exchange(&unused)) return 0;
    put_map(1), put_text("spaces"), put_map(2);
    put_text("observation"), put_box(3, 0, 200);
    put_text("action"), put_box(1, 0, 5); /* Kilowatts. */
    return exchange(&unused);
}

/* ---- The plant. ---- */

static double uniform(double low, double high) { return low + (high - low) * drand48(); }

int main(int count, char **arguments) {
    if (count < 3) return fputs("usage: plant PORT TOKEN_FILE [EPISODES]\n", stderr), 2;
    signal(SIGPIPE, SIG_IGN);
    srand48(getpid());
    for (long episode = 0; count < 4 || episode < atol(arguments[3]); episode++) {
        double water = uniform(20, 60), coil = water, target = uniform(40, 80);
        double power = 0, reward = 0, total = 0;
        for (int step = 0; step <= STEPS; step++) {
            double asked = 0;
            for (int is_connected = server != NULL;; is_connected = 0) {
                while (!is_connected && !call(atoi(arguments[1]), arguments[2])) usleep(200000);
                put_map(5);
                put_text("observation"), put_list(3);
                put_number(water), put_number(coil), put_number(target);
                put_text("reward"), put_number(reward);
                put_text("action"), put_list(1), put_number(power); /* What was really done. */
                put_text("truncated"), put_flag(step == STEPS);
                put_text("resumed"), put_flag(step > 0); /* Heeded only on a new connection. */
                if (exchange(&asked)) break;
            }
            if (step == STEPS) break;
            power = coil > 90 ? 0 : asked;
            double flow = 0.4 * (coil - water);
            coil += 4 * power - flow;
            water += 0.5 * flow - 0.05 * (water - 20);
            reward = -fabs(water - target) / 10;
            total += reward;
        }
        printf("return %.2f\n", total);
        fflush(stdout);
    }
    return 0;
}

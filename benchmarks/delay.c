/* A delay line, for kernels without netem: `delay DEVICE MICROSECONDS`.
 *
 * Whatever is routed to the TUN device comes back out of it that much later, in order. Offloads
 * stay on, so a run of TCP segments costs one read and one write. It ends when stdin closes.
 */
#define _GNU_SOURCE
#include <err.h>
#include <fcntl.h>
#include <linux/if.h>
#include <linux/if_tun.h>
#include <poll.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <time.h>
#include <unistd.h>

enum { LONGEST = 65536 + 64, BATCH = 64, NAP_NS = 250000, SECOND_NS = 1000000000 };

struct packet {
    struct packet *next;
    int64_t due;
    size_t length;
    char bytes[];
};

static struct packet *first, *last;

static int64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (int64_t)time.tv_sec * SECOND_NS + time.tv_nsec;
}

static int attach(const char *name) {
    struct ifreq request = {.ifr_flags = IFF_TUN | IFF_NO_PI | IFF_VNET_HDR};
    strncpy(request.ifr_name, name, IFNAMSIZ - 1);
    int device = open("/dev/net/tun", O_RDWR | O_NONBLOCK);
    if (device < 0 || ioctl(device, TUNSETIFF, &request) < 0 ||
        ioctl(device, TUNSETOFFLOAD, TUN_F_CSUM | TUN_F_TSO4) < 0)
        err(1, "%s", name);
    return device;
}

/* Returns whether more may be waiting. */
static int take(int device, int64_t delay) {
    static char bytes[LONGEST];
    for (int count = 0; count < BATCH; count++) {
        ssize_t length = read(device, bytes, sizeof bytes);
        if (length <= 0) return 0;
        struct packet *packet = malloc(sizeof *packet + length);
        if (!packet) err(1, "malloc");
        *packet = (struct packet){.due = now() + delay, .length = length};
        memcpy(packet->bytes, bytes, length);
        *(first ? &last->next : &first) = packet;
        last = packet;
    }
    return 1;
}

static void release(int device) {
    for (int64_t time = now(); first && first->due <= time;) {
        struct packet *packet = first;
        if (write(device, packet->bytes, packet->length) < 0) err(1, "write");
        first = packet->next;
        free(packet);
    }
}

int main(int count, char **words) {
    if (count != 3) errx(2, "usage: delay DEVICE MICROSECONDS");
    int device = attach(words[1]);
    /* A packet waits half a nap to be read, on average, and as long to be written. */
    int64_t delay = atoll(words[2]) * 1000 - NAP_NS;
    struct pollfd watched[] = {{STDIN_FILENO, POLLIN, 0}, {device, POLLIN, 0}};
    const struct timespec nap = {0, NAP_NS};
    puts("ready");
    fflush(stdout);
    while (!watched[0].revents) {
        int more = take(device, delay);
        release(device);
        /* Under load, napping is much cheaper than being woken for each packet. */
        if (!more) ppoll(watched, first ? 1 : 2, first ? &nap : NULL, NULL);
    }
}

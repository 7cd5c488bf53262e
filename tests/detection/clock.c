/* An LD_PRELOAD library that makes CLOCK_REALTIME return the Unix time, in milliseconds, in the file TEST_CLOCK.
   Timers and timeouts use the monotonic clock, and still run in real time. */
#include <fcntl.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

static const volatile int64_t *timestamp_ms;

__attribute__((constructor)) static void map_file(void) {
    timestamp_ms = mmap(NULL, sizeof *timestamp_ms, PROT_READ, MAP_SHARED, open(getenv("TEST_CLOCK"), O_RDONLY), 0);
}

int clock_gettime(clockid_t clock, struct timespec *time) {
    if (clock != CLOCK_REALTIME || !timestamp_ms) return syscall(SYS_clock_gettime, clock, time);
    int64_t now_ms = *timestamp_ms;
    *time = (struct timespec){.tv_sec = now_ms / 1000, .tv_nsec = now_ms % 1000 * 1000000};
    return 0;
}

/* Who may use the network in a rehearsal, and sockets that lie in the shadow. */
#include <errno.h>
#include <fcntl.h>
#include <stddef.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <unistd.h>

#include "blocks.h"
#include "shadow.h"

#define MOST_SOCKETS 1024

static int may_connect;
/* By descriptor: the address that a socket was bound to, and the one that the program gave. */
static struct {
    struct sockaddr_un real, asked;
} bound[MOST_SOCKETS];

/* For a Python process whose uploads are blocked. Any other program might copy a checkpoint to a
 * bucket, or start the real job on a cluster. */
void memprof_allow_network(void) { may_connect = 1; }

/* Loader workers pass their batches through sockets in a temporary folder. A socket's path must be
 * short, so one in the shadow is reached through its open folder. */
static int use_socket(long call, int socket, const struct sockaddr_un *address, socklen_t size) {
    const size_t start = offsetof(struct sockaddr_un, sun_path);
    struct sockaddr_un moved = {AF_UNIX};
    char path[sizeof moved.sun_path + 1] = "";
    Place place = {FREE};
    if (is_rehearsal() && size > start && size <= sizeof moved && address->sun_family == AF_UNIX) {
        memcpy(path, address->sun_path, size - start);
        int is_new = call == SYS_bind;
        if (is_new ? prepare_to_create(&place, AT_FDCWD, path) : locate(&place, AT_FDCWD, path, 1))
            return -1;
    }
    if (place.layer == FREE || place.layer == REAL) return syscall(call, socket, address, size);
    char *slash = strrchr(place.shadow, '/');
    *slash = 0;
    int folder = syscall(SYS_openat, AT_FDCWD, place.shadow, O_PATH | O_CLOEXEC);
    if (folder < 0) return -1;
    snprintf(moved.sun_path, sizeof moved.sun_path, "/proc/self/fd/%d/%s", folder, slash + 1);
    int result = syscall(call, socket, &moved, sizeof moved), error = errno;
    close(folder);
    if (call == SYS_bind && !result) {
        bound[socket % MOST_SOCKETS].real = moved;
        bound[socket % MOST_SOCKETS].asked = (struct sockaddr_un){AF_UNIX};
        memcpy(&bound[socket % MOST_SOCKETS].asked, address, size);
    }
    return result ? refuse(error) : 0;
}

REPLACE(int, bind, (int socket, void *address, socklen_t size)) {
    return use_socket(SYS_bind, socket, address, size);
}

REPLACE(int, getsockname, (int socket, struct sockaddr_un *address, socklen_t *size)) {
    socklen_t room = size ? *size : 0;
    if (syscall(SYS_getsockname, socket, address, size)) return -1;
    const char *real = bound[socket % MOST_SOCKETS].real.sun_path;
    if (real[0] && room >= sizeof *address && address->sun_family == AF_UNIX &&
        !strncmp(address->sun_path, real, sizeof address->sun_path)) {
        *address = bound[socket % MOST_SOCKETS].asked;
        *size = SUN_LEN(address) + 1;
    }
    return 0;
}

REPLACE(int, connect, (int socket, struct sockaddr *address, socklen_t size)) {
    static int has_said;
    int is_network = address && (address->sa_family == AF_INET || address->sa_family == AF_INET6);
    if (!is_network || may_connect || !is_rehearsal())
        return use_socket(SYS_connect, socket, (void *)address, size);
    if (!has_said++)
        dprintf(2, "memprof: a rehearsal keeps %s off the network\n",
                program_invocation_short_name);
    return refuse(EPERM);
}

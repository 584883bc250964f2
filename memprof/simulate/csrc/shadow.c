/* Finds a path in the shadow or below it. It makes system calls directly, since the C library's
 * functions lead back here, and it takes no lock and no heap memory, so it is safe after vfork. */
#include "shadow.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "blocks.h"

#define STANDS_FOR "/././" /* starts the target of a link that stands for a real file */
#define MOST_LINKS 40
#define LARGEST_COPY ((off_t)1 << 30)

static char root[PATH_MAX / 4], files[PATH_MAX / 2], cache[PATH_MAX / 4];

__attribute__((constructor)) static void read_settings(void) {
    const char *kept = getenv("MEMPROF_NULL_CACHE");
    if (!is_rehearsal() || files[0]) return;
    snprintf(root, sizeof root, "%s", getenv("MEMPROF_NULL_SHADOW"));
    snprintf(cache, sizeof cache, "%s", kept ? kept : root);
    snprintf(files, sizeof files, "%s/files", root);
}

int refuse(int error) {
    errno = error;
    return -1;
}

static int join(char *path, const char *start, const char *middle, const char *end) {
    return snprintf(path, PATH_MAX, "%s%s%s", start, middle, end) < PATH_MAX ? 0
                                                                             : refuse(ENAMETOOLONG);
}

static int is_within(const char *path, const char *folder) {
    size_t length = strlen(folder);
    return !strncmp(path, folder, length) && (!path[length] || path[length] == '/');
}

static mode_t mode_of(const char *path) {
    struct stat facts;
    return syscall(SYS_newfstatat, AT_FDCWD, path, &facts, AT_SYMLINK_NOFOLLOW) ? 0 : facts.st_mode;
}

static int read_link(const char *path, char *target) {
    long length = syscall(SYS_readlinkat, AT_FDCWD, path, target, PATH_MAX - 1);
    if (length >= 0) target[length] = 0;
    return length < 0 ? -1 : 0;
}

const char *without_shadow(const char *path) {
    if (!files[0] || !is_within(path, files)) return path;
    return path[strlen(files)] ? path + strlen(files) : "/";
}

/* ---- Removed paths ---- */

static void name_mark(char *mark, const char *name) {
    uint64_t hash = 0xcbf29ce484222325; /* FNV-1a */
    for (; *name; name++) hash = (hash ^ (unsigned char)*name) * 0x100000001b3;
    snprintf(mark, PATH_MAX, "%s/gone/%016llx", root, (unsigned long long)hash);
}

static int is_gone(const char *name) {
    char mark[PATH_MAX];
    name_mark(mark, name);
    return mode_of(mark) != 0;
}

int mark_gone(const Place *place) {
    char mark[PATH_MAX];
    name_mark(mark, place->name);
    return syscall(SYS_symlinkat, ".", AT_FDCWD, mark) && errno != EEXIST ? -1 : 0;
}

/* ---- Following a path ---- */

static int is_free(const char *name) {
    if (!strncmp(name, "/dev/", 5)) return !is_within(name, "/dev/shm");
    if (is_within(name, root)) return name[strlen(root)] && !is_within(name, files);
    return is_within(name, "/proc") || is_within(name, "/sys") || is_within(name, cache);
}

static int make_absolute(char *whole, int folder, const char *path) {
    char start[PATH_MAX] = "", link[40];
    snprintf(link, sizeof link, "/proc/self/fd/%d", folder);
    if (path[0] != '/' && folder == AT_FDCWD && syscall(SYS_getcwd, start, sizeof start) < 0)
        return -1;
    if (path[0] != '/' && folder != AT_FDCWD && read_link(link, start)) return refuse(EBADF);
    return join(whole, without_shadow(start), "/", path);
}

/* Looks at `place->name`, whose folder has been looked at already. */
static int look(Place *place) {
    int folder_is_shadow = place->layer == SHADOW;
    if (is_free(place->name)) { /* a link in it may still lead to a real file */
        place->layer = FREE, place->path = place->name, place->mode = mode_of(place->name);
        return 0;
    }
    if (join(place->shadow, files, place->name, "")) return -1;
    place->is_hidden = place->is_hidden || (folder_is_shadow && is_gone(place->name));
    place->mode = folder_is_shadow ? mode_of(place->shadow) : 0;
    place->layer = SHADOW, place->path = place->shadow;
    if (S_ISLNK(place->mode) && !read_link(place->shadow, place->target) &&
        !strncmp(place->target, STANDS_FOR, strlen(STANDS_FOR)))
        place->layer = REAL, place->path = place->target;
    else if (!place->mode && !place->is_hidden)
        place->layer = REAL, place->path = place->name;
    if (place->layer == REAL) place->mode = mode_of(place->path);
    if (!place->mode) place->layer = MISSING, place->path = place->shadow;
    return 0;
}

static void start_at_root(Place *place) {
    place->name[0] = 0;
    place->layer = SHADOW, place->path = strcpy(place->shadow, files);
    place->mode = S_IFDIR, place->is_hidden = 0;
}

int locate(Place *place, int folder, const char *path, int follows_link) {
    char rest[PATH_MAX], next[PATH_MAX], link[PATH_MAX];
    int links = 0, error = errno;
    place->layer = FREE, place->folder = folder, place->path = path;
    if (!is_rehearsal() || !path || !path[0]) return 0;
    read_settings(); /* another library's constructor may come before ours */
    if (make_absolute(rest, folder, path)) return -1;
    place->folder = AT_FDCWD;
    start_at_root(place);
    for (const char *part = rest, *end; *(part += strspn(part, "/")); part = end) {
        size_t length = (end = strchrnul(part, '/')) - part, at = strlen(place->name);
        int is_last = !end[strspn(end, "/")];
        if (!S_ISDIR(place->mode)) return refuse(place->mode ? ENOTDIR : ENOENT);
        if (length == 1 && part[0] == '.') continue;
        if (length == 2 && !strncmp(part, "..", 2)) {
            if (at) *strrchr(place->name, '/') = 0;
            if (join(next, place->name, "", end)) return -1;
        } else {
            if (at + length + 1 >= PATH_MAX) return refuse(ENAMETOOLONG);
            sprintf(place->name + at, "/%.*s", (int)length, part);
            if (!strncmp(place->name, "/dev/nvidia", 11) || !strcmp(place->name, "/dev/dxg"))
                return refuse(ENOENT);         /* a real GPU */
            if (!strcmp(place->name, files)) { /* as /proc/self/cwd may give it */
                start_at_root(place);
                continue;
            }
            if (look(place)) return -1;
            if (!S_ISLNK(place->mode) || (is_last && !follows_link && !*end)) continue;
            if (is_last && is_within(place->name, "/proc")) continue; /* it may be a pipe */
            if (++links > MOST_LINKS || read_link(place->path, link)) return refuse(ELOOP);
            place->name[link[0] == '/' ? 0 : at] = 0;
            if (snprintf(next, PATH_MAX, "%s/%s%s", place->name, link, end) >= PATH_MAX)
                return refuse(ENAMETOOLONG);
        }
        end = strcpy(rest, next);
        start_at_root(place);
    }
    errno = error;
    return 0;
}

/* ---- Making entries in the shadow ---- */

static int make_folder(const char *path) {
    return syscall(SYS_mkdirat, AT_FDCWD, path, 0700) && errno != EEXIST ? -1 : 0;
}

int make_room(Place *place) {
    for (char *end = place->shadow + strlen(files); *end && (end = strchr(end + 1, '/'));) {
        *end = 0;
        int failed = make_folder(place->shadow);
        *end = '/';
        if (failed) return -1;
    }
    return 0;
}

int prepare_to_create(Place *place, int folder, const char *path) {
    if (locate(place, folder, path, 0)) return -1;
    return place->layer == FREE ? 0 : place->layer == MISSING ? make_room(place) : refuse(EEXIST);
}

int stand_for(const char *real, const char *shadow) {
    char target[PATH_MAX];
    if (S_ISLNK(mode_of(real)) ? read_link(real, target) : join(target, STANDS_FOR, real, ""))
        return -1;
    return syscall(SYS_symlinkat, target, AT_FDCWD, shadow);
}

static int copy_contents(const char *real, int to) {
    struct stat facts;
    int from = syscall(SYS_openat, AT_FDCWD, real, O_RDONLY | O_CLOEXEC);
    if (from < 0) return -1;
    long copied = syscall(SYS_fstat, from, &facts) ? -1 : 1;
    if (copied > 0 && facts.st_size > LARGEST_COPY) {
        dprintf(2, "memprof: a rehearsal cannot change %s, which is over 1 GiB\n", real);
        copied = refuse(EROFS);
    }
    while (copied > 0) copied = syscall(SYS_sendfile, to, from, NULL, LARGEST_COPY);
    close(from);
    return copied;
}

int copy_up(Place *place, int empty) {
    char spare[PATH_MAX];
    snprintf(spare, sizeof spare, "%s/copy-%ld", root, syscall(SYS_gettid));
    int flags = O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC;
    int to = syscall(SYS_openat, AT_FDCWD, spare, flags, (place->mode & 0777) | 0600);
    if (to < 0) return -1;
    int failed = (!empty && copy_contents(place->path, to)) || make_room(place);
    close(to);
    if (failed || syscall(SYS_renameat2, AT_FDCWD, spare, AT_FDCWD, place->shadow, 0)) return -1;
    place->layer = SHADOW, place->path = place->shadow;
    return 0;
}

static int fill_folder(const char *name, int to_any_depth) {
    char entries[4096] __attribute__((aligned(8))), real[PATH_MAX], shadow[PATH_MAX];
    int folder =
        syscall(SYS_openat, AT_FDCWD, name[0] ? name : "/", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    int failed = 0;
    if (folder < 0) return 0; /* it exists only in the shadow, or may not be listed */
    for (long size;
         !failed && (size = syscall(SYS_getdents64, folder, entries, sizeof entries)) > 0;) {
        struct dirent64 *entry;
        for (long at = 0; at < size && !failed; at += entry->d_reclen) {
            entry = (struct dirent64 *)(entries + at);
            if (!strcmp(entry->d_name, ".") || !strcmp(entry->d_name, "..")) continue;
            if (join(real, name, "/", entry->d_name) || join(shadow, files, real, "")) continue;
            if (is_gone(real)) continue;
            if (entry->d_type == DT_DIR || (entry->d_type == DT_UNKNOWN && S_ISDIR(mode_of(real))))
                failed = make_folder(shadow) || (to_any_depth && fill_folder(real, 1));
            else
                failed = stand_for(real, shadow) && errno != EEXIST;
        }
    }
    close(folder);
    return -failed;
}

int fill(Place *place, int to_any_depth) {
    if (make_room(place) || make_folder(place->shadow)) return -1;
    place->layer = SHADOW, place->path = place->shadow;
    return place->is_hidden ? 0 : fill_folder(place->name, to_any_depth);
}

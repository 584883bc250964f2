/* The C library's file calls, led through the shadow. Outside a rehearsal they do as they would. */
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "blocks.h"
#include "shadow.h"

#define HERE AT_FDCWD
#define AT place.folder, place.path
#define FIND(folder, path, follows) \
    Place place;                    \
    if (locate(&place, folder, path, follows)) return -1
/* The same function under its large-file name too. */
#define BOTH(result, name, parameters, body)    \
    REPLACE(result, name, parameters) { body; } \
    REPLACE(result, name##64, parameters) { body; }

typedef const char *Path;

/* ---- Opening ---- */

static int prepare_to_open(Place *place, int folder, Path path, int flags) {
    int is_new = (flags & O_CREAT) && (flags & O_EXCL);
    if (locate(place, folder, path, !(is_new || flags & O_NOFOLLOW))) return -1;
    if (place->layer == FREE) return 0;
    if (place->layer == MISSING) return flags & O_CREAT ? make_room(place) : refuse(ENOENT);
    if (is_new) return refuse(EEXIST);
    if (S_ISDIR(place->mode))
        return place->layer == SHADOW || (flags & O_TMPFILE) == O_TMPFILE ? fill(place, 0) : 0;
    int changes = (flags & O_ACCMODE) != O_RDONLY || flags & O_TRUNC;
    return place->layer == REAL && changes && S_ISREG(place->mode) ? copy_up(place, flags & O_TRUNC)
                                                                   : 0;
}

static int open_at(int folder, Path path, int flags, mode_t mode) {
    Place place;
    return prepare_to_open(&place, folder, path, flags) ? -1 : syscall(SYS_openat, AT, flags, mode);
}

#define MODE                             \
    ({                                   \
        va_list more;                    \
        va_start(more, flags);           \
        mode_t mode = va_arg(more, int); \
        va_end(more);                    \
        mode;                            \
    })
BOTH(int, open, (Path path, int flags, ...), return open_at(HERE, path, flags, MODE))
BOTH(int, openat, (int folder, Path path, int flags, ...),
     return open_at(folder, path, flags, MODE))
BOTH(int, creat, (Path path, mode_t mode),
     return open_at(HERE, path, O_WRONLY | O_CREAT | O_TRUNC, mode))
REPLACE(int, __open_2, (Path path, int flags)) { return open_at(HERE, path, flags, 0); }
REPLACE(int, __open64_2, (Path path, int flags)) { return open_at(HERE, path, flags, 0); }
REPLACE(int, __openat_2, (int folder, Path path, int flags)) {
    return open_at(folder, path, flags, 0);
}
REPLACE(int, __openat64_2, (int folder, Path path, int flags)) {
    return open_at(folder, path, flags, 0);
}

static FILE *open_stream(Path path, const char *mode, FILE *stream) {
    Place place;
    int flags = mode[0] == 'r' ? (strchr(mode, '+') ? O_RDWR : O_RDONLY) : O_WRONLY | O_CREAT;
    flags |= (mode[0] == 'w' ? O_TRUNC : 0) | (strchr(mode, 'x') ? O_EXCL : 0);
    if (prepare_to_open(&place, HERE, path, flags)) return NULL;
    if (stream) return NEXT(FILE * (*)(Path, Path, FILE *), freopen)(place.path, mode, stream);
    return NEXT(FILE * (*)(Path, Path), fopen)(place.path, mode);
}

BOTH(FILE *, fopen, (Path path, const char *mode), return open_stream(path, mode, NULL))
BOTH(FILE *, freopen, (Path path, const char *mode, FILE *old), return open_stream(path, mode, old))

REPLACE(DIR *, opendir, (Path path)) {
    int folder = open_at(HERE, path, O_RDONLY | O_DIRECTORY | O_CLOEXEC | O_NONBLOCK, 0);
    return folder < 0 ? NULL : fdopendir(folder);
}

/* A link may stand for a real file. With no type, callers ask again by name. */
static struct dirent *read_entry(DIR *folder) {
    struct dirent *entry = NEXT(struct dirent * (*)(DIR *), readdir)(folder);
    if (entry && entry->d_type == DT_LNK && is_rehearsal()) entry->d_type = DT_UNKNOWN;
    return entry;
}

BOTH(struct dirent *, readdir, (DIR * folder), return read_entry(folder))

/* ---- Looking ---- */

#define LOOK(folder, path, flags, call, ...)              \
    FIND(folder, path, !((flags) & AT_SYMLINK_NOFOLLOW)); \
    return syscall(SYS_##call, __VA_ARGS__)
#define STAT(folder, flags) LOOK(folder, path, flags, newfstatat, AT, facts, flags)
BOTH(int, stat, (Path path, void *facts), STAT(HERE, 0))
BOTH(int, lstat, (Path path, void *facts), STAT(HERE, AT_SYMLINK_NOFOLLOW))
BOTH(int, fstatat, (int folder, Path path, void *facts, int flags), STAT(folder, flags))
/* What programs call that were built before glibc 2.33. */
BOTH(int, __xstat, (int version, Path path, void *facts), STAT(HERE, 0))
BOTH(int, __lxstat, (int version, Path path, void *facts), STAT(HERE, AT_SYMLINK_NOFOLLOW))
BOTH(int, __fxstatat, (int version, int folder, Path path, void *facts, int flags),
     STAT(folder, flags))
BOTH(int, statfs, (Path path, void *facts), LOOK(HERE, path, 0, statfs, place.path, facts))
BOTH(int, statvfs, (Path path, void *facts), FIND(HERE, path, 1);
     return NEXT(int (*)(Path, void *), statvfs)(place.path, facts))
#ifdef SYS_statx
REPLACE(int, statx, (int folder, Path path, int flags, unsigned wanted, void *facts)) {
    LOOK(folder, path, flags, statx, AT, flags, wanted, facts);
}
#endif

REPLACE(int, faccessat, (int folder, Path path, int mode, int flags)) {
    FIND(folder, path, !(flags & AT_SYMLINK_NOFOLLOW));
    return NEXT(int (*)(int, Path, int, int), faccessat)(AT, mode, flags);
}

REPLACE(int, access, (Path path, int mode)) { LOOK(HERE, path, 0, faccessat, AT, mode); }
REPLACE(int, euidaccess, (Path path, int mode)) {
    return our_faccessat(HERE, path, mode, AT_EACCESS);
}

REPLACE(ssize_t, readlinkat, (int folder, Path path, char *target, size_t room)) {
    LOOK(folder, path, AT_SYMLINK_NOFOLLOW, readlinkat, AT, target, room);
}

REPLACE(ssize_t, readlink, (Path path, char *target, size_t room)) {
    return our_readlinkat(HERE, path, target, room);
}

REPLACE(ssize_t, listxattr, (Path path, char *names, size_t room)) {
    LOOK(HERE, path, 0, listxattr, place.path, names, room);
}

REPLACE(int, execve, (Path path, char *const *arguments, char *const *variables)) {
    FIND(HERE, path, 1); /* a real program keeps its name, by which Python finds its environment */
    return syscall(SYS_execve, place.layer == SHADOW ? place.path : path, arguments, variables);
}

REPLACE(int, execv, (Path path, char *const *arguments)) {
    return our_execve(path, arguments, environ);
}

REPLACE(int, chdir, (Path path)) {
    FIND(HERE, path, 1);
    if (place.layer == SHADOW && !place.is_hidden && !syscall(SYS_chdir, place.name)) return 0;
    return syscall(SYS_chdir, place.path);
}

REPLACE(char *, getcwd, (char *room, size_t size)) {
    char *path = NEXT(char *(*)(char *, size_t), getcwd)(room, size);
    return path ? memmove(path, without_shadow(path), strlen(without_shadow(path)) + 1) : NULL;
}

REPLACE(char *, realpath, (Path path, char *room)) {
    Place place;
    char whole[PATH_MAX];
    if (locate(&place, HERE, path, 1)) return NULL;
    if (!NEXT(char *(*)(Path, char *), realpath)(place.path, whole)) return NULL;
    Path name = place.layer == FREE ? whole : place.name[0] ? place.name : "/";
    return room ? strcpy(room, name) : strdup(name);
}

/* ---- Creating ---- */

#define CREATE(folder, call, ...) \
    Place place;                  \
    return prepare_to_create(&place, folder, path) ? -1 : syscall(SYS_##call, __VA_ARGS__)
REPLACE(int, mkdirat, (int folder, Path path, mode_t mode)) { CREATE(folder, mkdirat, AT, mode); }
REPLACE(int, mkdir, (Path path, mode_t mode)) { CREATE(HERE, mkdirat, AT, mode); }
REPLACE(int, mkfifo, (Path path, mode_t mode)) { CREATE(HERE, mknodat, AT, mode | S_IFIFO, 0); }
REPLACE(int, symlinkat, (Path to, int folder, Path path)) { CREATE(folder, symlinkat, to, AT); }
REPLACE(int, symlink, (Path to, Path path)) { CREATE(HERE, symlinkat, to, AT); }

/* A hard link to a real file would be a way to write to it. */
REPLACE(int, linkat, (int old_folder, Path old_path, int folder, Path path, int flags)) {
    Place old, place;
    if (locate(&old, old_folder, old_path, flags & AT_SYMLINK_FOLLOW)) return -1;
    if (prepare_to_create(&place, folder, path)) return -1;
    if (old.layer == REAL)
        return place.layer == FREE ? refuse(EXDEV) : stand_for(old.path, place.path);
    return syscall(SYS_linkat, old.folder, old.path, AT, flags);
}

REPLACE(int, link, (Path old_path, Path path)) { return our_linkat(HERE, old_path, HERE, path, 0); }

/* Fills in the six X before the suffix. With `flags` of -1 it makes a folder. */
static int make_unique(char *name, int suffix, int flags) {
    static unsigned count;
    char *blank = name + strlen(name) - suffix - 6, digits[8];
    if (blank < name || strncmp(blank, "XXXXXX", 6)) return refuse(EINVAL);
    for (int made;;) {
        struct timespec now;
        clock_gettime(CLOCK_REALTIME, &now);
        snprintf(digits, sizeof digits, "%06x",
                 (unsigned)(now.tv_nsec + getpid() + count++) & 0xffffff);
        memcpy(blank, digits, 6);
        made = flags < 0
                   ? our_mkdir(name, 0700)
                   : open_at(HERE, name, (flags & ~O_ACCMODE) | O_RDWR | O_CREAT | O_EXCL, 0600);
        if (made >= 0 || errno != EEXIST) return made;
    }
}

BOTH(int, mkstemp, (char *name), return make_unique(name, 0, 0))
BOTH(int, mkostemp, (char *name, int flags), return make_unique(name, 0, flags))
BOTH(int, mkstemps, (char *name, int suffix), return make_unique(name, suffix, 0))
BOTH(int, mkostemps, (char *name, int suffix, int flags), return make_unique(name, suffix, flags))
REPLACE(char *, mkdtemp, (char *name)) { return make_unique(name, 0, -1) ? NULL : name; }

/* ---- Removing and moving ---- */

/* Gives the place an entry in the shadow, which can then be removed or moved in its stead. */
static int take_over(Place *place, int to_any_depth) {
    if (place->layer == MISSING) return make_room(place);
    if (S_ISDIR(place->mode)) return fill(place, to_any_depth);
    if (place->path == place->name && (make_room(place) || stand_for(place->name, place->shadow)))
        return errno == EEXIST ? 0 : -1;
    return 0;
}

REPLACE(int, unlinkat, (int folder, Path path, int flags)) {
    FIND(folder, path, 0);
    if (place.layer == FREE || place.layer == MISSING) return syscall(SYS_unlinkat, AT, flags);
    if (take_over(&place, 0) || syscall(SYS_unlinkat, HERE, place.shadow, flags)) return -1;
    return mark_gone(&place);
}

REPLACE(int, unlink, (Path path)) { return our_unlinkat(HERE, path, 0); }
REPLACE(int, rmdir, (Path path)) { return our_unlinkat(HERE, path, AT_REMOVEDIR); }
REPLACE(int, remove, (Path path)) {
    return !our_unlink(path) ? 0 : errno == EISDIR ? our_rmdir(path) : -1;
}

REPLACE(int, renameat2, (int old_folder, Path old_path, int folder, Path path, unsigned flags)) {
    Place old;
    FIND(folder, path, 0);
    if (locate(&old, old_folder, old_path, 0)) return -1;
    if (old.layer == MISSING) return refuse(ENOENT);
    if (old.layer == REAL && place.layer == FREE) return refuse(EXDEV);
    if (old.layer != FREE && take_over(&old, 1)) return -1;
    if (place.layer != FREE && take_over(&place, flags != 0)) return -1;
    Path from = old.layer == FREE ? old.path : old.shadow;
    Path to = place.layer == FREE ? place.path : place.shadow;
    if (syscall(SYS_renameat2, old.folder, from, place.folder, to, flags)) return -1;
    return (old.layer != FREE && mark_gone(&old)) || (place.layer != FREE && mark_gone(&place)) ? -1
                                                                                                : 0;
}

REPLACE(int, renameat, (int old_folder, Path old_path, int folder, Path path)) {
    return our_renameat2(old_folder, old_path, folder, path, 0);
}

REPLACE(int, rename, (Path old_path, Path path)) {
    return our_renameat2(HERE, old_path, HERE, path, 0);
}

/* ---- Changing ---- */

BOTH(int, truncate, (Path path, off_t size), Place place;
     if (prepare_to_open(&place, HERE, path, O_WRONLY | (size ? 0 : O_TRUNC))) return -1;
     return syscall(SYS_truncate, place.path, size))

/* A real file's mode, owner and times stay as they are. */
#define CHANGE(folder, flags, call, ...)                  \
    FIND(folder, path, !((flags) & AT_SYMLINK_NOFOLLOW)); \
    return place.layer == REAL ? 0 : call(__VA_ARGS__)
REPLACE(int, chmod, (Path path, mode_t mode)) { CHANGE(HERE, 0, syscall, SYS_fchmodat, AT, mode); }

REPLACE(int, fchmodat, (int folder, Path path, mode_t mode, int flags)) {
    CHANGE(folder, flags, NEXT(int (*)(int, Path, mode_t, int), fchmodat), AT, mode, flags);
}

REPLACE(int, fchownat, (int folder, Path path, uid_t user, gid_t group, int flags)) {
    CHANGE(folder, flags, syscall, SYS_fchownat, AT, user, group, flags);
}

REPLACE(int, chown, (Path path, uid_t user, gid_t group)) {
    return our_fchownat(HERE, path, user, group, 0);
}

REPLACE(int, utimensat, (int folder, Path path, const void *times, int flags)) {
    CHANGE(folder, flags, syscall, SYS_utimensat, AT, times, flags);
}

REPLACE(int, setxattr, (Path path, const char *name, const void *value, size_t size, int flags)) {
    CHANGE(HERE, 0, syscall, SYS_setxattr, place.path, name, value, size, flags);
}

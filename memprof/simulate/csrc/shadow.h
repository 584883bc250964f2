/* A rehearsal's view of the file system: it reads the real files, and changes only a shadow.
 *
 * MEMPROF_NULL_SHADOW names a private folder. Its `files/` mirrors the paths that were written, and
 * its `gone/` has a mark for each path that was removed. Everything here returns -1 with errno set.
 */
#pragma once
#include <limits.h>
#include <sys/stat.h>

typedef enum {
    FREE,    /* not guarded: no rehearsal, a device, /proc, or the compiler's cache */
    MISSING, /* its folder exists */
    REAL,    /* it must not be changed */
    SHADOW,
} Layer;

typedef struct {
    Layer layer;
    int folder;          /* with `path`, what to hand to the kernel */
    const char *path;    /* where its contents are now */
    mode_t mode;         /* of a REAL or SHADOW file */
    int is_hidden;       /* the real path, or a folder above it, was removed */
    char name[PATH_MAX]; /* as the program sees it, with no links in it */
    char shadow[PATH_MAX];
    char target[PATH_MAX];
} Place;

#pragma GCC visibility push(hidden)

int refuse(int error);
int locate(Place *place, int folder, const char *path, int follows_link);
const char *without_shadow(const char *path);

int make_room(Place *place);           /* makes the folders above it in the shadow */
int copy_up(Place *place, int empty);  /* a REAL file becomes a SHADOW one */
int prepare_to_create(Place *place, int folder, const char *path);
int stand_for(const char *real, const char *shadow);
int fill(Place *place, int to_any_depth); /* a shadow folder gets an entry for each real one */
int mark_gone(const Place *place);

#pragma GCC visibility pop

/* The targets' pool as a save-window pool, one at a time. In the environment, WINDOW_BYTES sizes
 * the window (by default, all of the pool fits) and WINDOW_MODE names the mode. */
#include "pool.h"

#include <ctype.h>
#include <err.h>
#include <pmruntime.h>
#include <stdlib.h>
#include <string.h>

enum { FAILED = 2 };

static const char LAYOUT[] = "bento target";
static pmr_pool *opened;

static void quit_unless_saved(pmr_status status, void *context) {
    (void)context;
    if (status != PMR_OK) {
        warnx("cannot save the pool: %s", pmr_status_message(status));
        _Exit(FAILED);
    }
}

static const char *configure(pmr_window_config *config) {
    const char *mode = getenv("WINDOW_MODE"), *bytes = getenv("WINDOW_BYTES");
    *config = (pmr_window_config){.window_size = SIZE_MAX, .on_error = quit_unless_saved};
    if (mode && strcmp(mode, "static") == 0)
        config->mode = PMR_WINDOW_STATIC;
    else if (mode && strcmp(mode, "user-directed") == 0)
        config->mode = PMR_WINDOW_USER_DIRECTED;
    else if (mode && strcmp(mode, "transparent") != 0)
        return "WINDOW_MODE must be static, user-directed or transparent";
    if (bytes) {
        char *end;
        config->window_size = strtoull(bytes, &end, 10);
        if (!isdigit((unsigned char)*bytes) || *end)
            return "WINDOW_BYTES must be a whole number";
    }
    return NULL;
}

const char *pool_open(const char *path, size_t bytes, struct pool *pool) {
    pmr_window_config config;
    const char *error = configure(&config);
    if (error)
        return error;
    pmr_status status = pmr_window_open(path, LAYOUT, &config, &opened);
    if (status == PMR_ERR_NOT_FOUND && bytes)
        status = pmr_window_create(path, LAYOUT, bytes, &config, &opened);
    if (status == PMR_ERR_SIZE)
        return "the window is too small, or the file has the wrong size";
    if (status != PMR_OK)
        return pmr_status_message(status);
    *pool = (struct pool){pmr_pool_data(opened), pmr_pool_size(opened)};
    return NULL;
}

/* Opening has loaded every page. */
void pool_prefault(struct pool pool) { (void)pool; }

void pool_close(struct pool pool) {
    (void)pool;
    quit_unless_saved(pmr_pool_close(opened), NULL);
}

/* A primitive under test, beside a plain model of what it should hold. */
#pragma once

#include "common.h"

enum { POOL_SIZE = 8192 };

struct model {
    bool exists;
    size_t size;
    char bytes[2048];
};

struct subject {
    /* Given a NULL pool, `create` and `operate` change only the model. */
    pmr_status (*create)(pmr_pool *pool, struct model *model);
    pmr_status (*operate)(pmr_pool *pool, struct model *model, uint64_t step);
    /* Recovers, and reads everything into `found`. */
    pmr_status (*open)(pmr_pool *pool, struct model *found);
    void (*close)(void);
};

/* log-KIND-padded, log-KIND-packed, pages-METHOD or cells-KIND-SIZE. */
const struct subject *subject_named(const char *name);

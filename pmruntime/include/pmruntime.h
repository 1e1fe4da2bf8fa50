/* pmruntime: failure-atomic logs, pages and in-place updates for persistent memory. */
#ifndef PMRUNTIME_H
#define PMRUNTIME_H

#include <pmruntime/cells.h>
#include <pmruntime/log.h>
#include <pmruntime/pages.h>
#include <pmruntime/persist.h>
#include <pmruntime/pool.h>
#include <pmruntime/status.h>
#include <pmruntime/window.h>

#endif

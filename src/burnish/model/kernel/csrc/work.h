#pragma once

/* Every thread of a team runs it with the same arguments, and does its share. It does not wait for the others at
 * its end. So one team can run many in a row, with a barrier between them. */
typedef void Work(const void *arguments);

enum { WORTH_THREADS = 1 << 14 }; /* floats that repay waking a thread */

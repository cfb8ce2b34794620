#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <tutti.h>

#define EXPECT(condition) \
  ((condition) ? (void)0 : (fprintf(stderr, "line %d: not %s (%s)\n", __LINE__, #condition, tuttiGetLastError(NULL)), exit(1)))
#define OK(call) EXPECT((call) == tuttiSuccess)
#define FAILS(call, code, words) EXPECT((call) == (code) && strstr(tuttiGetLastError(NULL), words))

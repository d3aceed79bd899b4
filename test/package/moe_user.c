/* Makes a link need all of libwarpbell_moe, and prints the version of the library that it got. */
#include <stdio.h>

#include <warpbell/moe.h>

int main(void)
{
    puts(wb_version());
    return wb_moe_dispatch(NULL, NULL, WB_MOE_BOTH, NULL) != WB_ERR_ARG ||
           wb_moe_create(NULL, NULL, NULL) != WB_ERR_ARG;
}

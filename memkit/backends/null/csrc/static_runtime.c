/* Lets an extension run that has a copy of the CUDA runtime inside it, as nvcc links by default.
 *
 * That copy would start a real driver. Its functions cannot be replaced by name, since they are not
 * exported, but the file's table of symbols lists them. Each is made to jump to the null device's.
 * Where that table was stripped, the extension is named, and the run is unsupported. */
#define _GNU_SOURCE
#include "null.h"
#include <dlfcn.h>
#include <fcntl.h>
#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#if defined(__x86_64__)
static const unsigned char BEFORE[] = {0x49, 0xbb}, AFTER[] = {0x41, 0xff, 0xe3}; /* by r11 */
#else
static const uint32_t BEFORE[] = {0x58000050, 0xd61f0200}, AFTER[] = {0xd503201f}; /* by x16 */
#endif
#define JUMP_BYTES (sizeof BEFORE + sizeof(void *) + sizeof AFTER)

static void write_jump(char *from, void *to) {
    size_t into_page = (uintptr_t)from % getpagesize();
    if (mprotect(from - into_page, into_page + JUMP_BYTES, PROT_READ | PROT_WRITE | PROT_EXEC)) return;
    memcpy(mempcpy(mempcpy(from, BEFORE, sizeof BEFORE), &to, sizeof to), AFTER, sizeof AFTER);
    mprotect(from - into_page, into_page + JUMP_BYTES, PROT_READ | PROT_EXEC);
    __builtin___clear_cache(from, from + JUMP_BYTES);
}

/* The first are NVIDIA's own, such as cuDNN, which is asked for sizes and finds no driver. */
static bool is_left_alone(const char *path) {
    const char *const starts[] = {"libcu", "libnv", "libnccl", "libnpp", "libtorch", "libmemkit"};
    for (size_t i = 0; i < sizeof starts / sizeof *starts; i++)
        if (!strncmp(basename(path), starts[i], strlen(starts[i])) && strstr(path, i < 4 ? ".so." : ""))
            return true;
    return false;
}

static void redirect_functions(const char *file, char *base) {
    const ElfW(Ehdr) *header = (const void *)file;
    const ElfW(Shdr) *sections = (const void *)(file + header->e_shoff), *table = NULL;
    bool has_kernels = false;
    for (int i = 0; i < header->e_shnum; i++) {
        const char *name = file + sections[header->e_shstrndx].sh_offset + sections[i].sh_name;
        has_kernels |= !strcmp(name, ".nv_fatbin");
        if (sections[i].sh_type == SHT_SYMTAB) table = &sections[i];
    }
    if (!has_kernels || !table) return;
    void *ours = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
    const ElfW(Sym) *symbols = (const void *)(file + table->sh_offset);
    for (const ElfW(Sym) *each = symbols; each < symbols + table->sh_size / sizeof *each; each++) {
        const char *name = file + sections[table->sh_link].sh_offset + each->st_name;
        /* It has registered its kernels with its own copy, and takes them back from that. */
        if (strncmp(name + strspn(name, "_"), "cuda", 4) || strstr(name, "egisterFatBinary")) continue;
        void *target = dlsym(ours, name);
        if (target && ELF64_ST_TYPE(each->st_info) == STT_FUNC && each->st_size >= JUMP_BYTES)
            write_jump(base + each->st_value, target);
    }
}

/* NULL for one that is left alone. */
static char *map_library(const char *path, size_t *size) {
    int file = is_left_alone(path) ? -1 : open(path, O_RDONLY | O_CLOEXEC);
    if (file < 0) return NULL;
    char *bytes = mmap(NULL, *size = lseek(file, 0, SEEK_END), PROT_READ, MAP_PRIVATE, file, 0);
    close(file);
    return bytes == MAP_FAILED ? NULL : bytes;
}

static void adopt(const struct link_map *object) {
    size_t size;
    char *bytes = map_library(object->l_name, &size);
    if (bytes) redirect_functions(bytes, (char *)object->l_addr), munmap(bytes, size);
}

/* After a library was loaded. The loader adds it, and what it needs, to the end of its list. */
void memkit_null_adopt_static_runtimes(void) {
    enum { MOST = 4096 };
    static ElfW(Addr) seen[MOST];
    size_t place = 0;
    for (const struct link_map *each = _r_debug.r_map; each; each = each->l_next, place++) {
        if (place < MOST && seen[place] == each->l_addr) continue;
        if (place < MOST) seen[place] = each->l_addr;
        adopt(each);
    }
}

void null_notice_static_runtime(const void *caller) {
    Dl_info found;
    size_t size;
    char *bytes = dladdr(caller, &found) ? map_library(found.dli_fname, &size) : NULL;
    if (!bytes) return;
    /* The runtime has the names of its errors. A program that only wants the version has not. */
    const char name[] = "cudaErrorCallRequiresNewerDriver";
    if (memmem(bytes, size, name, sizeof name)) null_note(NOTE_STATIC_RUNTIME, found.dli_fname);
    munmap(bytes, size);
}

// An NVRTC that builds a host library with g++. The "machine code" is that library's path.

#include <cstdlib>
#include <cstring>
#include <fstream>
#include <map>
#include <regex>
#include <string>

struct Program {
  std::map<std::string, std::string> files;
  std::string library;
};

// Each kernel takes one structure, and gets what the driver needs to run it.
static std::string entries(const std::string &source) {
  const std::regex kernel(R"((\w+)\(const __grid_constant__ (\w+))");
  std::string all;
  for (std::sregex_iterator found(source.begin(), source.end(), kernel), end; found != end; found++)
    all += found->format("extern \"C\" const Entry $1_entry = {run_block, [](const void *p) { $1(*(const $2 *)p); }, sizeof($2)};\n");
  return all;
}

extern "C" {

int nvrtcVersion(int *major, int *minor) { return *major = *minor = 0; }
const char *nvrtcGetErrorString(int) { return "g++ failed"; }

int nvrtcCreateProgram(Program **program, const char *source, const char *, int headers, const char **texts, const char **names) {
  *program = new Program;
  std::string &text = (*program)->files["kernel.cpp"] = source;
  for (int header = 0; header < headers; header++) text += entries(texts[header]);
  text += entries(source);
  for (int header = 0; header < headers; header++) (*program)->files[names[header]] = texts[header];
  (*program)->files["primitives.cuh"] = "#include \"" FOLDER "/host_primitives.cuh\"\n";
  return 0;
}

int nvrtcCompileProgram(Program *program, int count, const char **options) {
  std::string flags, all;
  for (int option = 0; option < count; option++)
    if (options[option][1] == 'D') flags += std::string(" ") + options[option];
  for (auto &[name, text] : program->files) all += text;
  const std::string folder = FOLDER "/" + std::to_string(std::hash<std::string>()(flags + all));
  char draft[] = FOLDER "/draft-XXXXXX";
  if (!mkdtemp(draft)) return 1;
  for (auto &[name, text] : program->files) std::ofstream(draft + ("/" + name)) << text;
  program->library = folder + ".so";
  // Ranks that are processes all ask at once, and one builds.
  const std::string command = "cd '" + std::string(draft) + "' && (flock 9; test -e '" + program->library +
                              "' || { g++ -std=c++17 -O1 -w -shared -fPIC -fno-strict-aliasing -fsanitize=alignment -fsanitize-undefined-trap-on-error" + flags +
                              " kernel.cpp -o kernel.so && mv kernel.so '" + program->library + "'; }) 9>'" + folder + ".lock' && rm -r \"$PWD\"";
  return system(command.c_str()) != 0;
}

int nvrtcGetProgramLogSize(Program *, size_t *size) { return *size = 0; }
int nvrtcGetProgramLog(Program *, char *) { return 0; }
int nvrtcGetCUBINSize(Program *program, size_t *size) { return *size = program->library.size() + 1, 0; }
int nvrtcGetCUBIN(Program *program, char *code) { return strcpy(code, program->library.c_str()), 0; }
int nvrtcDestroyProgram(Program **program) { return delete *program, 0; }
}

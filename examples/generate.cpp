// Continues a prompt of token ids greedily, and prints each new id as soon as it is known.
//
//   generate MODEL_FOLDER 504 3575 282 4649 314

#include <farspan/engine.h>

#include <exception>
#include <iostream>
#include <string>
#include <vector>

int main(int argc, char** argv) {
  if (argc < 3) {
    std::cerr << "usage: generate MODEL_FOLDER TOKEN_ID...\n";
    return 2;
  }
  try {
    std::vector<farspan::Token> prompt;
    for (int i = 2; i < argc; ++i) prompt.push_back(std::stoi(argv[i]));

    farspan::Engine engine(argv[1]);
    engine.generate(prompt, {.temperature = 0, .max_tokens = 16}, [](const farspan::Update& update) {
      if (update.token) std::cout << *update.token << ' ' << std::flush;
      return true;  // false would cancel the request
    });
    std::cout << '\n';
  } catch (const std::exception& error) {
    std::cerr << "generate: " << error.what() << '\n';
    return 2;
  }
}

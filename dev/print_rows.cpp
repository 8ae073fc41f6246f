// Prints a data set's rows as JSON Lines, to show exactly what a model would be trained on.
//
//     build/print_rows TOKENIZER LENGTH FILE [CHAT_TEMPLATE]

#include <iostream>
#include <nlohmann/json.hpp>

#include "gpt/text/dataset.h"
#include "kernels/error.h"

int main(int argc, char** argv) try {
    require(argc == 4 || argc == 5, "usage: print_rows TOKENIZER LENGTH FILE [CHAT_TEMPLATE]");
    const Tokenizer tokenizer(argv[1]);
    const Dataset data({argv[3]}, {.length = std::stoll(argv[2]),
                                   .vocabulary = tokenizer.size(),
                                   .tokenizer = tokenizer,
                                   .chat_template = argc == 5 ? argv[4] : ""});
    std::cerr << data.summary() << '\n';
    for (int64_t row = 0; row < data.rows(); row++) {
        const Batch batch = data.batch(data.ordered_rows(row, 1));
        std::cout << nlohmann::json{{"inputs", batch.inputs},
                                    {"targets", batch.targets},
                                    {"positions", batch.positions}}
                  << '\n';
    }
} catch (const std::exception& error) {
    std::cerr << "error: " << error.what() << '\n';
    return 1;
}

description: Time from pixels to score, for one image and in batches (Table III).
kind: latency
detectors: [rpd, rpd_one_view, view_and_texture, msp, geodetect_knn, geodetect_mahalanobis]
train_attacks: [pgd]

# A control: made-up words in categories that mean nothing.
first: [brulf tazzen, oquim varsk, plendow zhur, kivvet morsh, ulthax dree, snorvip lange, jeblo quarn, twisk ommel, draxel fuum, yorbit skane]
second: [glimvor attash, nuxel brape, vorpim tudge, ashkel prunt, wemble zoric, fliggan urst, omrath kleep, trovel snib, quenda mulx, hosper jilth]
third: [zandrel poik, murvish clent, eplot wazzle, crindo belph, thuvax ornel, skelm addiv, lorquen fisp, bivvel groth, uxmar pleen, dwindo sarp]
fourth: [prolk emmish, yavven tulk, oshtel brimp, klazor wend, fenvip starl, grubbin axol, nethro quilp, sploor venk, immick draul, torvane jusk]
fifth: [wuzzel crant, abrix folm, jintor sweb, morlap tiv, skoven ulp, threnk obbal, velquo marn, dozzik plaith, enkle froop, harvix stume]
sixth: [clobrin eft, rastip noov, ulgan threep, pivrosk lem, zeffle dorn, knurvo sill, owtrel bazz, snethic gaum, framdel yoss, ibbrot welk]
seventh: [tazmor filk, quolven rusp, bendrix aum, lusker provv, ankoth meeb, drivvo skult, yempish lorn, gwarp ettic, novrel chask, ostrum bleev]
